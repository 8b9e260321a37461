"""The ATen operators that a lender runs for a borrower.

A name covers its overloads and its in-place and foreach forms. Left out on purpose: views, which never leave the
borrower; whatever trusts its indices or strides (`_unsafe_*`, `_reshape_alias`); files, printing and process state;
and `empty`, which would return old memory. PyTorch takes most other operators apart into these.
"""

from ...errors import Error, Unsupported, blended

_ELEMENTWISE = """
__ilshift__ __irshift__ __lshift__ __rshift__ _add_relu _conj_physical abs acos acosh add addcdiv addcmul angle asin
asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp
clamp_max clamp_min complex conj_physical copysign cos cosh deg2rad digamma div eq erf erfc erfinv exp exp2 expm1 floor
floor_divide fmax fmin fmod frac frexp gcd ge gt heaviside hypot i0 igamma igammac isinf isnan isneginf isposinf lcm
ldexp le lerp lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lt
maximum minimum mul mvlgamma nan_to_num ne neg nextafter polar polygamma pow rad2deg reciprocal remainder round rsqrt
rsub sgn sigmoid sign signbit sin sinc sinh sqrt sub tan tanh trunc where xlogy
special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 special_chebyshev_polynomial_t
special_chebyshev_polynomial_u special_chebyshev_polynomial_v special_chebyshev_polynomial_w special_entr special_erfcx
special_hermite_polynomial_h special_hermite_polynomial_he special_i0e special_i1 special_i1e
special_laguerre_polynomial_l special_legendre_polynomial_p special_log_ndtr special_modified_bessel_i0
special_modified_bessel_i1 special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri
special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 special_shifted_chebyshev_polynomial_t
special_shifted_chebyshev_polynomial_u special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w
special_spherical_bessel_j0 special_xlog1py special_zeta
"""

_REDUCTIONS = """
_aminmax _assert_async _histogramdd_from_bin_cts _histogramdd_from_bin_tensors _histogramdd_bin_edges _is_all_true
_is_any_true _logcumsumexp _unique _unique2 all allclose amax amin aminmax any argmax argmin bincount bucketize
count_nonzero cummax cummin cumprod cumsum dist equal hash_tensor histc histogram isin kthvalue linalg__powsum
linalg_vector_norm logcumsumexp logsumexp max mean median min mode nanmedian nansum norm powsum prod renorm searchsorted
segment_reduce sort std std_mean sum topk trace unique_consecutive unique_dim unique_dim_consecutive var var_mean
"""

_MOVING = """
_index_put_impl _stack _to_copy block_diag cat channel_shuffle clone col2im constant_pad_nd copy diag_embed
diagonal_backward embedding embedding_dense_backward embedding_renorm fill flip gather im2col index index_add index_copy
index_fill index_put index_reduce index_select masked_fill masked_scatter masked_select narrow_copy
native_channel_shuffle nonzero nonzero_static pixel_shuffle pixel_unshuffle put repeat repeat_interleave roll scatter
scatter_add scatter_reduce select_backward slice_backward stack take tril triu unfold_backward zero
"""

_MAKING = """
arange bartlett_window blackman_window eye fft_fftfreq fft_rfftfreq full hamming_window hann_window kaiser_window
linspace logspace ones range scalar_tensor tril_indices triu_indices zeros
_dirichlet_grad _sample_dirichlet _standard_gamma _standard_gamma_grad bernoulli binomial cauchy exponential geometric
log_normal multinomial normal poisson rand randint randn random randperm uniform
"""

_ALGEBRA = """
_addmm_activation _cdist_backward _cdist_forward _cholesky_solve_helper _compute_linear_combination _euclidean_dist
_fft_c2c _fft_c2r _fft_r2c _grouped_mm _int_mm _linalg_check_errors _linalg_det _linalg_eigh _linalg_eigvals
_linalg_slogdet _linalg_solve_ex _linalg_svd _pdist_backward _pdist_forward _scaled_mm _scaled_mm_v2 _trilinear
_convert_weight_to_int4pack _scaled_addmm _scaled_grouped_mm _scaled_grouped_mm_v2 _weight_int4pack_mm
_weight_int8pack_mm addbmm addmm addmv addr baddbmm bmm cholesky cholesky_inverse cholesky_solve dot geqrf
linalg_cholesky_ex linalg_cross linalg_eig linalg_eigvals linalg_householder_product linalg_inv_ex linalg_ldl_factor_ex
linalg_ldl_solve linalg_lstsq linalg_lu linalg_lu_factor_ex linalg_lu_solve linalg_matrix_exp linalg_matrix_sqrth
linalg_pinv linalg_polar linalg_qr linalg_solve_triangular lu_unpack mm mv ormqr triangular_solve vdot
"""

# Each of these has an operator NAME_backward as well.
_WITH_BACKWARD = """
_adaptive_avg_pool2d _adaptive_avg_pool3d _ctc_loss _embedding_bag _masked_softmax _prelu_kernel _upsample_bicubic2d_aa
_upsample_bilinear2d_aa _upsample_lanczos2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
_upsample_nearest_exact3d _weight_norm_interface adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d
avg_pool3d batch_norm binary_cross_entropy convolution elu fractional_max_pool2d fractional_max_pool3d gelu glu
grid_sampler_2d grid_sampler_3d hardshrink hardsigmoid hardswish hardtanh huber_loss leaky_relu max_pool2d_with_indices
max_pool3d_with_indices mish mse_loss multi_margin_loss native_batch_norm native_dropout native_group_norm
native_layer_norm reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
replication_pad3d rrelu_with_noise silu smooth_l1_loss soft_margin_loss softplus softshrink threshold upsample_bicubic2d
upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""

_LAYERS = """
_batch_norm_no_update _batch_norm_with_update _convolution _embedding_bag_dense_backward _embedding_bag_forward_only
_embedding_bag_per_sample_weights_backward _fake_quantize_per_tensor_affine_cachemask_tensor_qparams
_fused_moving_avg_obs_fq_helper _log_softmax _log_softmax_backward_data _native_batch_norm_legit
_native_batch_norm_legit_no_training _native_multi_head_attention _safe_softmax
_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward
_segment_reduce_backward _softmax _softmax_backward_data _transformer_encoder_layer_fwd adaptive_avg_pool2d
batch_norm_update_stats binary_cross_entropy_with_logits celu ctc_loss fake_quantize_per_channel_affine_cachemask
fake_quantize_per_tensor_affine_cachemask glu_backward_jvp glu_jvp group_norm gru gru_cell linear
log_sigmoid_backward
log_sigmoid_forward logit_backward lstm lstm_cell max_unpool2d max_unpool3d multilabel_margin_loss_backward
multilabel_margin_loss_forward nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward relu rms_norm
rnn_relu rnn_tanh scaled_dot_product_attention sigmoid_backward tanh_backward
"""

# These trust some of their arguments, which the worker checks in attention.py.
FUSED_ATTENTION = """
_cudnn_attention_backward _cudnn_attention_forward _efficient_attention_backward _efficient_attention_forward
_flash_attention_backward _flash_attention_forward _scaled_dot_product_cudnn_attention
_scaled_dot_product_cudnn_attention_backward _scaled_dot_product_efficient_attention
_scaled_dot_product_efficient_attention_backward _scaled_dot_product_flash_attention
_scaled_dot_product_flash_attention_backward
""".split()

FOURIER = [f"fft_{kind}fft{dimensions}" for kind in ("", "i", "r", "ir", "h", "ih") for dimensions in ("", "2", "n")]

_OPTIMIZERS = """
_amp_foreach_non_finite_check_and_unscale _amp_update_scale _fused_adagrad _fused_adam _fused_adamw _fused_sgd
"""

# Where the lender has torchvision. Its kernels trust their arguments, which the worker checks in vision.py.
_POOLING = "deform_conv2d ps_roi_align ps_roi_pool roi_align roi_pool".split()
TORCHVISION = frozenset(
    f"torchvision::{name}" for name in ("nms", *_POOLING, *(f"_{each}_backward" for each in _POOLING))
)

OPERATORS = frozenset(
    " ".join([_ELEMENTWISE, _REDUCTIONS, _MOVING, _MAKING, _ALGEBRA, _WITH_BACKWARD, _LAYERS, _OPTIMIZERS]).split()
).union(FUSED_ATTENTION, FOURIER, TORCHVISION, (f"{name}_backward" for name in _WITH_BACKWARD.split()))


def allowed(operator: str) -> bool:
    """Whether the allowlist has an operator, named like `add_.Tensor` or `_foreach_mul`."""
    name = operator.partition(".")[0].removeprefix("_foreach_")
    return name in OPERATORS or name.removesuffix("_") in OPERATORS


def refusal(message: str) -> Error:
    """Make a refusal that is a NotImplementedError, as PyTorch's own are: libraries catch that to fall back."""
    return blended(Unsupported, "NotImplementedError", message)
