#!/usr/bin/env bash
# scripts/install_platform.sh FOLDER windows|arm|torch-oldest|torch-newest
#
# Installs this checkout for another platform or torch, on x86 Linux, or brings that installation up to date.
# platforms.mk has put uv in FOLDER/tools, and gives an absolute path.
#   FOLDER/NAME/python     runs that platform's Python
#   FOLDER/NAME/project    a copy of the tests, and of what they read
# lastbit is installed from its wheel, so any checkout can reuse FOLDER, with its downloads and compiled kernels.
set -euo pipefail
export UV_CACHE_DIR=$1/downloads
folder=$1 name=$2
uv=$folder/tools/bin/uv
home=$folder/$name
cd "$(dirname "$0")/.."

need() {
    command -v "$1" >/dev/null || { echo "This needs $1: install $2." >&2; exit 2; }
}

# The version of torch in the first line of pyproject.toml that has this comparison.
torch_version() {
    grep -o -m 1 "\"torch$1[0-9.]*" pyproject.toml | cut -d= -f2- | tr -d =
}

conda_python() {
    need micromamba "it from conda-forge"
    [ -d "$home/env/conda-meta" ] || micromamba create --quiet --yes --no-pyc --channel conda-forge \
        --prefix "$home/env" --platform "$@" python=3.11
}

install() {
    "$uv" pip install --quiet --reinstall-package lastbit "$wheel[test-torch]" "$@"
}

install_for() {
    install --python "$folder/tools" --python-version 3.11 --only-binary :all: "torch==$(torch_version ==)" \
        --python-platform "$@"
}

# For this machine's own Python.
install_tool() {
    "$uv" pip install --quiet --python "$folder/tools" "$@"
}

write_python() {
    { echo '#!/bin/bash'; echo "export NUMBA_CACHE_DIR='$home/kernels'"; cat; } >"$home/python"
    chmod +x "$home/python"
}

native() {
    "$uv" venv --quiet --allow-existing --python "$folder/tools" "$home/env"
    install --python "$home/env" "$@"
    write_python <<END
exec '$home/env/bin/python' "\$@"
END
}

windows() {
    need wine "Debian's wine and wine64"
    conda_python win-64 vc14_runtime
    install_for windows --target "$home/env/Lib/site-packages" pip
    export WINEPREFIX=$home/wine WINEDEBUG=-all
    [ -d "$WINEPREFIX" ] || WINEDLLOVERRIDES="mscoree,mshtml=" wine winecfg -v win10
    # Packages that are written in Rust need this source of random bytes. Wine 8.0 has it only under its older name.
    echo 'EXPORTS ProcessPrng = advapi32.SystemFunction036' >"$home/random.def"
    ld -m i386pep --shared --entry 0 -o "$home/env/bcryptprimitives.dll" "$home/random.def"
    # Wine makes no symbolic links, which the hub's cache needs, so the model is fetched from outside it.
    install_tool huggingface_hub
    "$folder/tools/bin/hf" download --quiet "$(sed -n 's/^MODEL = "\(.*\)"/\1/p' examples/compress_text.py)" \
        config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json
    # The overrides load Microsoft's own C library, with its exp and log, in place of Wine's.
    # Intel's OpenMP cannot read Wine's list of cores. Z: is this machine's root.
    # Under Wine, Python starts only if its streams are a terminal, a pipe or nothing.
    write_python <<END
export WINEPREFIX='$WINEPREFIX' WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b'
export KMP_AFFINITY=disabled WINEPATH='Z:$home/env;Z:$home/env/Library/bin;Z:$home/env/Scripts'
export NUMBA_CACHE_DIR="Z:\$NUMBA_CACHE_DIR" HF_HOME="Z:\${HF_HOME:-\$HOME/.cache/huggingface}" HF_HUB_OFFLINE=1
set -o pipefail
wine '$home/env/python.exe' "\$@" </dev/null 2>&1 | cat
END
    # Only Windows' own pip makes lastbit.exe.
    "$home/python" -m pip install --quiet --no-index --no-deps --no-compile --force-reinstall "Z:$wheel"
}

arm() {
    need qemu-aarch64-static "Debian's qemu-user-static"
    conda_python linux-aarch64 sysroot_linux-aarch64=2.28 libstdcxx
    install_for aarch64-manylinux_2_28 --target "$home/env/lib/python3.11/site-packages"
    install_tool constriction numpy
    # torch crashes on an x86 machine's list of cores, and QEMU looks for files in this root first.
    local root=$home/env/aarch64-conda-linux-gnu/sysroot
    mkdir -p "$root/proc"
    for core in $(seq 0 $(($(nproc --all) - 1))); do
        printf 'processor\t: %d\nFeatures\t: fp asimd fphp asimdhp asimdrdm asimddp\n' "$core"
        printf 'CPU %s\t: %s\n' implementer 0x41 architecture 8 variant 0x3 part 0xd0c revision 1
        echo
    done >"$root/proc/cpuinfo"
    # With -0, sys.executable is this script, so child processes are emulated too.
    write_python <<END
exec qemu-aarch64-static -cpu neoverse-n1 -L '$root' -E LD_LIBRARY_PATH='$home/env/lib' -E PYTHONHOME='$home/env' \\
    -0 '$home/python' '$home/env/bin/python3.11' "\$@"
END
}

rm -rf "$home/project"
mkdir -p "$home/project"
cp -a docs examples scripts tests pyproject.toml "$home/project"
"$uv" build --quiet --wheel --python "$folder/tools" --out-dir "$home/project/dist"
wheel=$(echo "$home"/project/dist/*.whl)

case $name in
windows | arm) "$name" ;;
torch-oldest) native "torch==$(torch_version '>=')" ;;
torch-newest) native --upgrade-package torch torch ;;
*) echo "There is no platform named $name." >&2; exit 2 ;;
esac
