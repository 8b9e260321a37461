"""The part of the allowlist that `cupyx.scipy` serves on a GPU, and SciPy on a CPU. operations.py explains the form."""

_FILTER = "%output mode cval"
_WINDOWED = f"size @footprint {_FILTER} origin"
_MORPHING = "@structure iterations"
_SPECTRAL = "fs ?window nperseg noverlap nfft detrend"
_DESIGN = "btype analog output fs"

# The families that end in "like" give an array of their first argument's shape.
_NDIMAGE = {
    "image_like": {
        f"@input @weights / {_FILTER} origin": "convolve correlate",
        f"@input @weights / axis {_FILTER} origin": "convolve1d correlate1d",
        f"@input sigma / order {_FILTER} truncate radius axes": "gaussian_filter",
        f"@input sigma / axis order {_FILTER} truncate": "gaussian_filter1d",
        f"@input sigma / {_FILTER}": "gaussian_gradient_magnitude gaussian_laplace",
        f"@input / {_FILTER}": "laplace",
        f"@input / axis {_FILTER}": "prewitt sobel",
        f"@input / size {_FILTER} origin axes": "uniform_filter",
        f"@input size / axis {_FILTER} origin": "uniform_filter1d maximum_filter1d minimum_filter1d",
        f"@input / {_WINDOWED} axes": "maximum_filter minimum_filter median_filter",
        f"@input percentile / {_WINDOWED} axes": "percentile_filter",
        f"@input rank / {_WINDOWED} axes": "rank_filter",
        f"@input / size @footprint @structure {_FILTER} origin": """grey_closing grey_dilation grey_erosion grey_opening
            black_tophat white_tophat morphological_gradient morphological_laplace""",
        "@input shift / %output order mode cval prefilter": "shift",
    },
    "mask_like": {
        f"@input / {_MORPHING} @mask %output border_value origin brute_force": "binary_dilation binary_erosion",
        f"@input / {_MORPHING} %output origin @mask border_value brute_force": "binary_closing binary_opening",
        "@input / @structure %output origin": "binary_fill_holes",
        "@input / @structure1 @structure2 %output origin1 origin2": "binary_hit_or_miss",
        "@input / @structure @mask %output border_value origin": "binary_propagation",
    },
    "other": {
        "@input @matrix / offset output_shape %output order mode cval prefilter": "affine_transform",
        "@input @coordinates / %output order mode cval prefilter": "map_coordinates",
        "@input angle / axes reshape %output order mode cval prefilter": "rotate",
        "@input zoom / %output order mode cval prefilter | grid_mode": "zoom",
        "@input / order %output mode": "spline_filter",
        "@input / order axis %output mode": "spline_filter1d",
        "@input size / n axis": "fourier_ellipsoid fourier_uniform",
        "@input sigma / n axis": "fourier_gaussian",
        "@input shift / n axis": "fourier_shift",
        "@input / sampling return_distances return_indices": "distance_transform_edt",
        "rank connectivity": "generate_binary_structure",
        "@structure iterations": "iterate_structure",
        "@input / @structure": "label",
        "@input / max_label": "find_objects",
        "@input / @labels #index": """center_of_mass maximum maximum_position mean median minimum minimum_position
            standard_deviation sum sum_labels variance""",
    },
}

_SIGNAL = {
    "convolution": {
        "@in1 @in2 / mode method": "convolve correlate",
        "@in1 @in2 / mode axes": "fftconvolve oaconvolve",
        "@in1 @in2 / mode boundary fillvalue": "convolve2d correlate2d",
    },
    "filtering": {
        "@b @a @x / axis": "lfilter",
        "@b @a @x / axis padtype padlen method irlen": "filtfilt",
        "@sos @x / axis": "sosfilt",
        "@sos @x / axis padtype padlen": "sosfiltfilt",
    },
    "other": {
        "in1_len in2_len / mode": "correlation_lags",
        "@signal @divisor": "deconvolve",
        # Filtering
        "@volume / kernel_size": "medfilt",
        "@input / kernel_size": "medfilt2d",
        "@a @domain rank": "order_filter",
        "@im / mysize noise": "wiener",
        "@input @hrow @hcol": "sepfir2d",
        "@x window_length polyorder / deriv delta axis mode cval": "savgol_filter",
        "@data / axis type bp": "detrend",
        "@x / N axis": "hilbert",
        "@x / N": "hilbert2",
        "@x q / n ftype axis zero_phase": "decimate",
        "@x num / @t axis ?window domain": "resample",
        "@x up down / axis ?window padtype cval": "resample_poly",
        "@h @x / up down axis mode cval": "upfirdn",
        "@signal / lamb": "cspline1d qspline1d",
        "@cj @newx / dx x0": "cspline1d_eval qspline1d_eval",
        "@x n": "gauss_spline",
        # Design
        f"N Wn / {_DESIGN}": "butter",
        f"N rp Wn / {_DESIGN}": "cheby1",
        f"N rs Wn / {_DESIGN}": "cheby2",
        f"N rp rs Wn / {_DESIGN}": "ellip",
        "N Wn / rp rs btype analog ftype output fs": "iirfilter",
        "wp ws gpass gstop / analog ftype output fs": "iirdesign",
        "wp ws gpass gstop / analog fs": "buttord cheb1ord cheb2ord ellipord",
        "w0 Q / fs": "iirnotch iirpeak",
        "w0 Q / ftype fs | pass_zero": "iircomb",
        "numtaps cutoff / width window pass_zero scale fs": "firwin",
        "numtaps @freq @gain / nfreqs window | antisymmetric fs": "firwin2",
        "numtaps @bands @desired / @weight fs": "firls",
        "ripple width": "kaiserord",
        "numtaps width": "kaiser_atten",
        "a": "kaiser_beta",
        "@h / method n_fft": "minimum_phase",
        "window_length polyorder / deriv delta pos use": "savgol_coeffs",
        "@b / @a ?worN whole | fs include_nyquist": "freqz",
        "@sos / ?worN whole fs": "freqz_sos sosfreqz",
        "@b @a / ?worN": "freqs",
        "@b @a": "normalize tf2zpk",
        "@b @a / fs": "bilinear",
        "@b @a / pairing | analog": "tf2sos",
        "@sos": "sos2tf sos2zpk",
        "@z @p #k": "zpk2tf",
        "@z @p #k / pairing | analog": "zpk2sos",
        # Spectra
        "@x / fs ?window nfft detrend return_onesided scaling axis": "periodogram",
        f"@x / {_SPECTRAL} return_onesided scaling axis average": "welch",
        f"@x @y / {_SPECTRAL} return_onesided scaling axis average": "csd",
        f"@x @y / {_SPECTRAL} axis": "coherence",
        f"@x / {_SPECTRAL} return_onesided scaling axis mode": "spectrogram",
        f"@x / {_SPECTRAL} return_onesided boundary padded axis scaling": "stft",
        "@Zxx / fs ?window nperseg noverlap nfft input_onesided boundary time_axis freq_axis scaling": "istft",
        "@x @y @freqs / | normalize": "lombscargle",
        "@x / m w a | axis": "czt",
        "@x fn / m | fs endpoint axis": "zoom_fft",
        # Peaks
        "@x / ?height ?threshold distance ?prominence ?width wlen rel_height ?plateau_size": "find_peaks",
        "@x @peaks / wlen": "peak_prominences",
        "@x @peaks / rel_height | wlen": "peak_widths",
        "@data / axis order mode": "argrelmax argrelmin",
        # Waveforms and windows
        "@t f0 t1 f1 / method phi vertex_zero": "chirp",
        "@t / fc bw bwr tpr retquad retenv": "gausspulse",
        "@t / #width": "sawtooth",
        "@t / #duty": "square",
        "shape / idx dtype": "unit_impulse",
        "window Nx / fftbins": "get_window windows.get_window",
        "M / sym": """windows.barthann windows.bartlett windows.blackman windows.blackmanharris windows.bohman
            windows.boxcar windows.cosine windows.flattop windows.hamming windows.hann windows.nuttall windows.parzen
            windows.triang""",
        "M at / sym": "windows.chebwin",
        "M std / sym": "windows.gaussian",
        "M beta / sym": "windows.kaiser",
        "M / alpha sym": "windows.tukey",
        "M / center tau sym": "windows.exponential",
        "M / nbar sll norm sym": "windows.taylor",
    },
}

_SPECIAL = {
    "special": {
        "#x / !out": """cbrt cosdg cosm1 cotdg digamma ellipk ellipkm1 entr erf erfc erfcinv erfcx erfinv exp1 exp10
            exp2 expi expit expm1 exprel gamma gammaln gammasgn i0 i0e i1 i1e j0 j1 k0 k0e k1 k1e log1p log_expit
            log_ndtr loggamma logit ndtr ndtri psi rgamma sindg tandg y0 y1 zetac""",
        "#x1 #x2 / !out": """beta betaln binom boxcox boxcox1p chdtr chdtrc chdtri ellipeinc ellipkinc expn gammainc
            gammaincc gammainccinv gammaincinv huber inv_boxcox inv_boxcox1p kl_div pdtr pdtrc pdtri poch pseudo_huber
            rel_entr xlog1py xlogy yn zeta""",
        "#x1 #x2 #x3 / !out": """bdtr bdtrc bdtri betainc betaincinv fdtr fdtrc fdtri gdtr gdtrc lpmv nbdtr nbdtrc
            nbdtri radian wright_bessel""",
        "@x / axis": "softmax log_softmax",
    },
    "other": {
        "#x": "shichi sici sinc",
        "#x1 #x2": "ellipj",
        "@a / axis @b keepdims return_sign": "logsumexp",
        "@z / #k tol": "lambertw",
        "@a d": "multigammaln",
        "@n @x": "polygamma",
        "@n @z / derivative": "spherical_yn",
    },
}

# The transforms that NumPy has too are `xp.fft`'s.
_FFT = {
    "cosine": {
        "@x / type n axis norm": "dct dst idct idst",
        "@x / type s axes norm": "dctn dstn idctn idstn",
    },
    "other": {
        "@x / s axes norm": "hfft2 hfftn ihfft2 ihfftn",
        "@a dln mu / offset bias": "fht",
        "@A dln mu / offset bias": "ifht",
    },
}

_LINALG = {
    "other": {
        "@a @b / trans lower unit_diagonal | check_finite": "solve_triangular",
        "@a / permute_l | check_finite": "lu",
        "@a / | check_finite": "lu_factor",
        "@@lu_and_piv @b / trans | check_finite": "lu_solve",
        "@a": "expm bandwidth circulant companion fiedler fiedler_companion",
        "@a @b": "khatri_rao leslie",
        "@c / @r": "hankel toeplitz",
        "*arrs": "block_diag",
        "@a n / mode": "convolution_matrix",
        "n / scale": "dft",
        "n / dtype": "hadamard",
        "n / full": "helmert",
        "n": "hilbert",
    },
}

PREFIX = "scipy."
TABLES = {"ndimage": _NDIMAGE, "signal": _SIGNAL, "special": _SPECIAL, "fft": _FFT, "linalg": _LINALG}

# CuPy writes some arguments of these functions into the source of its kernels, so no other text may be among them.
# Letter case does not count.
WORDS = frozenset(
    """reflect constant nearest mirror wrap grid-mirror grid-constant grid-wrap clip fill symm pad circular symmetric
    edge smooth antisymmetric antireflect line odd even zeros mean median maximum minimum full valid same auto direct
    fft gust linear l c iir fir time freq conv dot homomorphic hilbert lowpass highpass bandpass bandstop low high band
    stop pass lp hp bp bs ba sos zpk butter cheby1 cheby2 ellip notch peak keep_odd minimal density spectrum psd complex
    magnitude angle phase quadratic logarithmic hyperbolic lin quad log hyp mid backward forward ortho t sqrtn n
    barthann bartlett blackman blackmanharris bohman boxcar cosine flattop hamming hann nuttall parzen triang chebwin
    gaussian kaiser tukey exponential taylor general_gaussian general_hamming lanczos interp grid-reflect
    rect rectangular box ones flat bart tri triangle black hamm ham han gauss cheb halfcosine poisson bands lowp highp
    bandp bessel butterworth elliptic cauer chebyshev1 chebyshev2""".split()
)

# What find_peaks may report. It returns an array for each: 0-d for one that was not asked for.
PEAK_PROPERTIES = """plateau_sizes left_edges right_edges peak_heights left_thresholds right_thresholds prominences
    left_bases right_bases widths width_heights left_ips right_ips""".split()
