@echo off
rem For a double click in Windows' Explorer, which would open install.ps1 in an editor.
powershell -NoProfile -ExecutionPolicy Bypass -File "%~dp0install.ps1" %*
pause
