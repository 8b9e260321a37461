# Installs, upgrades or removes NearGPU on Windows: finds a Python, and hands over to install.py.

function Test-Python([string[]] $Command) {
    # Running it also rules out the python.exe that only opens the Microsoft Store.
    $options = @($Command | Select-Object -Skip 1)
    $test = 'import sys; sys.exit(sys.version_info < (3, 11) or sys.maxsize < 2**32)'
    try { & $Command[0] @options -I -c $test *> $null } catch { return $false }
    return $LASTEXITCODE -eq 0
}

$candidates = 'py -3.14', 'py -3.13', 'py -3.12', 'py -3.11', 'py -3.15', 'python', 'python3' | ForEach-Object { , $_.Split() }
if ($env:PYTHON) { $candidates = , @($env:PYTHON) }

foreach ($candidate in $candidates) {
    if (Test-Python $candidate) {
        $options = @($candidate | Select-Object -Skip 1)
        & $candidate[0] @options (Join-Path $PSScriptRoot 'install.py') @args
        exit $LASTEXITCODE
    }
}

if ($env:PYTHON) {
    [Console]::Error.WriteLine("PYTHON is $env:PYTHON, which is not a 64-bit Python 3.11 or later. Correct it, or unset it.")
} else {
    [Console]::Error.WriteLine('NearGPU needs a 64-bit Python 3.11 or later, and none was found. Install one with')
    [Console]::Error.WriteLine('`winget install Python.Python.3.13` or from python.org, and run this again in a new terminal.')
}
exit 1
