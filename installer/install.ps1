# Installs, upgrades or removes NearGPU on Windows: finds or fetches a Python, and hands over to install.py.

$root = Join-Path $env:LOCALAPPDATA 'Programs/NearGPU'
$anyPython = 'sys.version_info >= (3, 11) and sys.maxsize > 2**32'
# CuPy has no build for 3.15, nor PyTorch for ARM. What the Store's Python writes in AppData, no other program sees.
$goodPython = "$anyPython and sys.version_info < (3, 15) and sysconfig.get_platform() == 'win-amd64'" +
    " and 'WindowsApps' not in sys.base_prefix"

function Test-Python([string[]] $Command, [string] $Condition) {
    # Running it also rules out the python.exe that only opens the Microsoft Store.
    $options = @($Command | Select-Object -Skip 1)
    try { & $Command[0] @options -I -c "import sys, sysconfig; sys.exit(not ($Condition))" *> $null } catch { return $false }
    return $LASTEXITCODE -eq 0
}

function Find-Python([string] $Condition) {
    $candidates = @(, @(Join-Path $root 'python/python.exe'))  # the setup program's
    $candidates += 'py -3.14', 'py -3.13', 'py -3.12', 'py -3.11', 'py -3.15', 'python', 'python3' | ForEach-Object { , $_.Split() }
    $candidates += , @(Join-Path $env:LOCALAPPDATA 'Programs/Python/Python314/python.exe')  # winget's
    foreach ($candidate in $candidates) {
        if (Test-Python $candidate $Condition) { return , $candidate }
    }
}

function Stop-Install([string] $Text) {
    [Console]::Error.WriteLine($Text)
    exit 1
}

$removing = $args -contains '--uninstall'
if ($env:PYTHON) {
    $python = @($env:PYTHON)
    if (-not (Test-Python $python $anyPython)) {
        Stop-Install "PYTHON is $env:PYTHON, which is not a 64-bit Python 3.11 or later. Correct it, or unset it."
    }
} else {
    $python = Find-Python $goodPython
    if (-not $python -and $removing) { $python = Find-Python $anyPython }
    if (-not $python -and (Get-Command winget -ErrorAction SilentlyContinue)) {
        # winget holds python.org's installer to the checksum in its own index.
        Write-Host 'No suitable Python was found, so Python 3.14 is being installed for this user.'
        winget install --exact --id Python.Python.3.14 --source winget --scope user --architecture x64
        $python = Find-Python $goodPython
    }
    if (-not $python) {
        Stop-Install ("NearGPU needs an x64 Python from 3.11 to 3.14, not the Microsoft Store's, and winget could not " +
            "fetch one. Use NearGPU's setup program, or install Python from python.org and run this again.")
    }
}

$options = @($python | Select-Object -Skip 1)
& $python[0] @options (Join-Path $PSScriptRoot 'install.py') @args
$code = $LASTEXITCODE
if ($removing -and $code -eq 0 -and (Test-Path -LiteralPath (Join-Path $root 'python'))) {
    Remove-Item -LiteralPath $root -Recurse -Force  # a Python cannot delete itself
}
exit $code
