"""The functions of kernel32 that `_winapi` lacks in some Python. Each raises if it fails."""

import ctypes
from ctypes import c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE
from typing import Any

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _raise_unless(result: Any, function: Any, arguments: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _function(name: str, result: Any, *arguments: Any) -> Any:
    function = _kernel32[name]
    function.restype, function.argtypes, function.errcheck = result, arguments, _raise_unless
    return function


AssignProcessToJobObject = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
CreateEvent = _function("CreateEventW", HANDLE, c_void_p, BOOL, BOOL, c_void_p)
CreateFileMapping = _function(
    "CreateFileMappingW", HANDLE, HANDLE, c_void_p, DWORD, DWORD, DWORD, c_void_p
)
CreateJobObject = _function("CreateJobObjectW", HANDLE, c_void_p, c_void_p)
MapViewOfFile = _function("MapViewOfFile", c_void_p, HANDLE, DWORD, DWORD, DWORD, c_size_t)
QueryInformationJobObject = _function(
    "QueryInformationJobObject", BOOL, HANDLE, DWORD, c_void_p, DWORD, c_void_p
)
RegisterWaitForSingleObject = _function(
    "RegisterWaitForSingleObject", BOOL, c_void_p, HANDLE, c_void_p, c_void_p, DWORD, DWORD
)
SetConsoleCtrlHandler = _function("SetConsoleCtrlHandler", BOOL, c_void_p, BOOL)
SetEvent = _function("SetEvent", BOOL, HANDLE)
SetInformationJobObject = _function("SetInformationJobObject", BOOL, HANDLE, DWORD, c_void_p, DWORD)
TerminateJobObject = _function("TerminateJobObject", BOOL, HANDLE, DWORD)
UnmapViewOfFile = _function("UnmapViewOfFile", BOOL, c_void_p)

GetErrorMode, SetErrorMode = _kernel32.GetErrorMode, _kernel32.SetErrorMode
