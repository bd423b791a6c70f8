#!/usr/bin/env bash
# Runs Windows Python with these arguments under Wine, and builds that Python on first use.
# It needs wine (on Debian: wine and wine64) and micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."
for tool in wine micromamba; do
    command -v $tool >/dev/null || { echo "$0: install $tool first." >&2; exit 2; }
done

bed=$PWD/.venv-windows
home=$bed/python
packages=$home/Lib/site-packages
unset PYTHONDONTWRITEBYTECODE # or every worker would compile torch again
export WINEPREFIX=$bed/wine WINEDEBUG=-all WINEPATH="Z:$home;Z:$home/Library/bin"
# Wine's own C runtime lacks functions that NumPy needs, and OpenMP cannot ask it about cores.
export WINEDLLOVERRIDES='mscoree,mshtml,winedbg.exe=;ucrtbase=n,b' KMP_AFFINITY=disabled

if [[ ! $bed/ready -nt pyproject.toml ]]; then
    # Python 3.12 calls functions that Wine 8 does not have.
    [[ -e $home/python.exe ]] ||
        micromamba create --quiet --yes --prefix "$home" --platform win-64 -c conda-forge python=3.11
    # pip would choose the dependencies for this system. uv can choose them for another.
    python3 -m venv "$bed/tools"
    "$bed/tools/bin/pip" install --quiet uv
    "$bed/tools/bin/uv" pip install --quiet --python "$bed/tools/bin/python" --target "$packages" \
        --python-platform windows --python-version 3.11 --editable '.[test]' torch==2.14.1
    printf 'Z:%s\n' "$PWD/src" "$PWD/stress" > "$packages/checkout.pth"
    wine wineboot --init
    wine winecfg -v win10
    touch "$bed/ready"
fi
# Through a pipe, as Windows Python refuses some other kinds of standard stream under Wine.
true | wine "$home/python.exe" "$@" 2>&1 | cat
