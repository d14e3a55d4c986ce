# shellcheck shell=bash
# Functions that install what the tests need. Source it from the repository's root.

tools=$PWD/target/tools

# install_debian_packages PACKAGE...
install_debian_packages() {
    if ! command -v apt-get >/dev/null; then
        echo "no apt-get here; install the likes of: $*" >&2
        return
    fi
    local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    for package in "$@"; do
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

# install_python_packages SPEC...: puts them in $tools/python.
install_python_packages() {
    if [[ ! -x $tools/python/bin/pip ]]; then
        python3 -c 'import ensurepip' 2>/dev/null || install_debian_packages python3-venv
        python3 -m venv "$tools/python"
    fi
    "$tools/python/bin/pip" install -q --disable-pip-version-check "$@"
}

# conda_prefix NAME SPEC...: succeeds if those of conda-forge are, or could be put, in $tools/NAME.
conda_prefix() {
    local prefix=$tools/$1
    shift
    [[ -e $prefix/complete ]] && return
    if command -v micromamba >/dev/null && rm -rf "$prefix" &&
        micromamba create -q -y -p "$prefix" --override-channels -c conda-forge "$@"; then
        touch "$prefix/complete"
    else
        echo "could not get $* from conda-forge; that takes micromamba on the PATH" >&2
        return 1
    fi
}
