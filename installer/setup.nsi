; NearGPU's setup program for Windows. It unpacks a Python and the source, and runs install.py, which does the rest.
; installer/windows.py builds it, and defines VERSION, STAGE, ICON and OUTPUT.

Target amd64-unicode
ManifestDPIAware true
RequestExecutionLevel user
SetCompressor /SOLID lzma
Name NearGPU
OutFile "${OUTPUT}"
BrandingText "NearGPU ${VERSION}"
ShowInstDetails show
ShowUninstDetails show

!include FileFunc.nsh
!include LogicLib.nsh
!include MUI2.nsh
!include Sections.nsh

!define ENTRY "Software\Microsoft\Windows\CurrentVersion\Uninstall\NearGPU"
!define PARTLY_INSTALLED 3  ; install.py's exit code when only the launcher or an engine failed

!define MUI_ICON "${ICON}"
!define MUI_UNICON "${ICON}"
!define MUI_COMPONENTSPAGE_NODESC
!define MUI_COMPONENTSPAGE_TEXT_TOP "NearGPU is installed for you alone, and downloads its libraries as it goes. \
    If you only want to chat with a model on a neighbour's GPU, untick PyTorch."
!define MUI_FINISHPAGE_TEXT "NearGPU is in the Start menu.$\r$\n$\r$\nWindows will ask whether Python may use the \
    network. That is NearGPU: choose Allow, or your neighbours cannot reach it."
!define MUI_FINISHPAGE_RUN "$INSTDIR\env\Scripts\pythonw.exe"
!define MUI_FINISHPAGE_RUN_PARAMETERS "-P -m neargpu"
!define MUI_FINISHPAGE_RUN_TEXT "Open NearGPU"

!insertmacro MUI_PAGE_COMPONENTS
!insertmacro MUI_PAGE_INSTFILES
!insertmacro MUI_PAGE_FINISH
!insertmacro MUI_UNPAGE_CONFIRM
!insertmacro MUI_UNPAGE_INSTFILES
!insertmacro MUI_LANGUAGE English

Var Engines

; The folder is install.py's, and cannot be chosen.
!macro FindFolder
    ReadEnvStr $INSTDIR LOCALAPPDATA
    StrCpy $INSTDIR "$INSTDIR\Programs\NearGPU"
!macroend

; Runs install.py with what it says in view, and leaves its exit code in $0.
!macro RunInstaller script arguments
    System::Call 'kernel32::SetEnvironmentVariable(t "PYTHON", p 0)'
    nsExec::ExecToLog '"$INSTDIR\python\python.exe" -I "${script}" ${arguments}'
    Pop $0
!macroend

Section NearGPU
    SectionIn RO
    StrCpy $Engines --no-engines
    SetDetailsPrint textonly
    ; One that is there stays, since the environment, the engines and the firewall's rules all point at it.
    ${IfNot} ${FileExists} "$INSTDIR\python\complete"
        SetOutPath "$INSTDIR\python"
        File /r "${STAGE}/python/*"
        FileOpen $0 "$INSTDIR\python\complete" w
        FileClose $0
    ${EndIf}
    RMDir /r "$INSTDIR\source"
    SetOutPath "$INSTDIR\source"
    File /r "${STAGE}/source/*"
    SetOutPath "$INSTDIR"
    File "${ICON}"
    ; Before the rest, so that an installation that fails can be removed too.
    WriteUninstaller "$INSTDIR\uninstall.exe"
    WriteRegStr HKCU "${ENTRY}" DisplayName NearGPU
    WriteRegStr HKCU "${ENTRY}" DisplayIcon "$INSTDIR\neargpu.ico"
    WriteRegStr HKCU "${ENTRY}" InstallLocation "$INSTDIR"
    WriteRegStr HKCU "${ENTRY}" UninstallString '"$INSTDIR\uninstall.exe"'
    WriteRegDWORD HKCU "${ENTRY}" NoModify 1
    WriteRegDWORD HKCU "${ENTRY}" NoRepair 1
    SetOutPath "$PROFILE"  ; nothing that it starts may keep the folder in use
    SetDetailsPrint both
SectionEnd

Section "PyTorch, and the engines for this machine's GPU" EnginesSection
    StrCpy $Engines --engines
SectionEnd

Section -Install
    DetailPrint "Installing. This can take some minutes."
    !insertmacro RunInstaller "$INSTDIR\source\installer\install.py" $Engines
    ${If} $0 == ${PARTLY_INSTALLED}
        MessageBox MB_ICONEXCLAMATION "NearGPU is installed, but its Start menu entry, PyTorch or an engine is not. \
            The list behind this message says why. Run this again to try once more." /SD IDOK
        SetErrorLevel $0
    ${ElseIf} $0 != 0
        SetErrorLevel 1
        Abort "NearGPU was not installed. The last lines below say why."
    ${EndIf}
    WriteRegStr HKCU "${ENTRY}" DisplayVersion "${VERSION}"
    WriteRegStr HKCU "${ENTRY}" Engines $Engines
SectionEnd

Function .onInit
    !insertmacro FindFolder
    ReadRegStr $Engines HKCU "${ENTRY}" Engines
    ${GetParameters} $0
    ClearErrors
    ${GetOptions} $0 /NOENGINES $1
    ${IfNot} ${Errors}
    ${OrIf} $Engines == --no-engines
        !insertmacro UnselectSection ${EnginesSection}
    ${EndIf}
FunctionEnd

Section Uninstall
    !insertmacro FindFolder
    SetOutPath "$PROFILE"
    ${If} ${FileExists} "$INSTDIR\python\complete"
        StrCpy $1 "$INSTDIR\install.py"
        ${IfNot} ${FileExists} $1
            StrCpy $1 "$INSTDIR\source\installer\install.py"
        ${EndIf}
        !insertmacro RunInstaller $1 --uninstall
        ${If} $0 != 0
            SetErrorLevel 1
            Abort "NearGPU was not removed. The last lines below say why."
        ${EndIf}
    ${EndIf}
    SetDetailsPrint textonly
    RMDir /r "$INSTDIR"  ; a Python cannot delete itself
    DeleteRegKey HKCU "${ENTRY}"
SectionEnd
