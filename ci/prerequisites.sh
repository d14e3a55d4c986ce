# shellcheck shell=bash
# Installs what the tests need, and exports where it is. Source it from the repository's root.

debian_packages=(libfabric1 libze1 shellcheck iproute2 nftables openssh-client openssh-server procps)
python_packages=(mypy==2.5.0 ruff==0.17.8)
tools=$PWD/target/tools

install_debian_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "no apt-get here; the tests need the likes of: ${debian_packages[*]}" >&2
        return
    fi
    local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    python3 -c 'import ensurepip' 2>/dev/null || missing+=(python3-venv)
    for package in "${debian_packages[@]}"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID != 0)); then
        if ! command -v sudo >/dev/null; then
            echo "there is no sudo here; as root, run: apt-get install ${missing[*]}" >&2
            return 1
        fi
        apt=(sudo "${apt[@]}")
    fi
    echo "installing ${missing[*]}"
    # An unreachable source that we do not need must not stop us.
    "${apt[@]}" update || true
    "${apt[@]}" -o DPkg::Lock::Timeout=120 install -y --no-install-recommends "${missing[@]}"
}

install_python_packages() {
    [[ -x $tools/python/bin/pip ]] || python3 -m venv "$tools/python"
    "$tools/python/bin/pip" install -q --disable-pip-version-check "${python_packages[@]}"
}

# conda_prefix NAME SPEC: succeeds if conda-forge's SPEC is, or could be put, in $tools/NAME.
conda_prefix() {
    [[ -e $tools/$1/complete ]] && return
    if command -v micromamba >/dev/null && rm -rf "${tools:?}/$1" &&
        micromamba create -q -y -p "$tools/$1" --override-channels -c conda-forge "$2"; then
        touch "$tools/$1/complete"
    else
        echo "could not get $2 with micromamba; the tests that need it are skipped" >&2
        return 1
    fi
}

install_debian_packages
install_python_packages
if [[ -z ${TEST_LIBFABRIC2:-} ]] && conda_prefix libfabric libfabric=2; then
    export TEST_LIBFABRIC2=$tools/libfabric/lib
fi
# Last on the PATH, since a conda prefix brings its own copies of common programs.
if ! command -v mpichversion >/dev/null && conda_prefix mpich mpich=5.0; then
    PATH+=:$tools/mpich/bin
fi
export FI_TCP_IFACE=lo
