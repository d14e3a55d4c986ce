# shellcheck shell=bash
# Functions that make and boot a small emulated machine. Source it after ci/prerequisites.sh.
# The machine has no network device and no disk: its files are those of the folder $guest.

guest=$(mktemp -d)
trap 'rm -rf "$guest" "$guest".*' EXIT
mkdir -p "$guest"/{bin,dev,etc,proc,sys,tmp}

# debian_files SUITE ARCHITECTURE KERNEL: unpacks that kernel and busybox once, without installing
# them or touching apt's own state, and prints their folder.
debian_files() (
    set -e
    folder=${tools:?}/$1-$3
    if [[ ! -d $folder ]]; then
        mkdir -p "$guest.apt"/{lists/partial,no-sources,unpacked} "$tools"
        cd "$guest.apt"
        mirror=$(sed -n '/^URIs: */{s///p;q}' /etc/apt/sources.list.d/debian.sources)
        echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" >list
        options=(-qq -o "Dir::Etc::SourceList=$PWD/list" -o "Dir::Etc::SourceParts=$PWD/no-sources"
            -o "Dir::State::Lists=$PWD/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$PWD"
            -o "APT::Architecture=$2" -o "APT::Architectures=$2" -o "APT::Sandbox::User=$(id -un)")
        apt-get "${options[@]}" update >&2
        image=$(apt-cache "${options[@]}" depends "$3" | awk '$1 == "Depends:" { print $2; exit }')
        apt-get "${options[@]}" download "$image" busybox-static >&2
        for package in *.deb; do
            dpkg-deb --extract "$package" unpacked
        done
        mv unpacked "$folder"
    fi
    echo "$folder"
)

# built NAME: the last program of that name among those that cargo has reported in $reports.
built() {
    grep -oP "\"executable\":\"\\K[^\"]*/$1(-[0-9a-f]{16})?(?=\")" <<<"${reports:?}" | tail -n 1
}

# guest_copy PATH...: gives the guest these files or folders, at the same paths.
guest_copy() {
    cp --recursive --dereference --parents "$@" "$guest"
}

# guest_run FILES SECONDS QEMU... <SCRIPT: boots the kernel in FILES and runs the script there.
# Each `check NAME COMMAND...` of the script must succeed, and there must be one.
guest_run() {
    local files=$1 seconds=$2
    shift 2
    cp "$(find "$files" -name busybox -type f -path '*/bin/*')" "$guest/bin"
    echo '127.0.0.1 localhost' >"$guest/etc/hosts"
    cat >"$guest/checks"
    cat >"$guest/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/bin:/usr/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/shm
mount -t tmpfs tmpfs /dev/shm
ip link set lo up
hostname localhost
ulimit -l unlimited
check() {
    name=$1 started=$(date +%s)
    shift
    echo "== $name"
    if "$@" </dev/null 2>&1; then outcome=ok; else outcome=FAILED; fi
    printf '%-6s %4d s  %s\n' $outcome $(($(date +%s) - started)) "$name" | tee -a /summary
}
echo "Linux $(uname -rm), $(grep -m 1 KernelPageSize /proc/self/smaps | tr -s ' ')"
(. /checks) && echo '== summary' && cat /summary && ! grep -q ^FAILED /summary && echo 'all passed'
poweroff -f
INIT
    chmod +x "$guest/init"
    (cd "$guest" && find . | cpio --quiet --create --format newc --owner 0:0) >"$guest.initrd"
    timeout --foreground "$seconds" "$@" -accel tcg -smp 2 -m 4G -nic none -nographic -no-reboot \
        -kernel "$files"/boot/vmlinuz-* -initrd "$guest.initrd" \
        -append 'console=ttyS0 console=ttyAMA0 loglevel=2 panic=-1 mitigations=off' </dev/null |
        sed --unbuffered 's/\r//g; s/\x1b\(c\|\[[0-9;?]*[a-zA-Z]\)//g' | tee "$guest.log"
    grep -qx 'all passed' "$guest.log"
}
