# shellcheck shell=bash
# Shared by the engine scripts, which define `up` and then call `main "$@"`. Needs root on Debian.
#
# An engine runs in a box: its own network, mount, PID, UTS and IPC namespaces. Its Debian packages are
# unpacked into DIR and laid over /usr and /etc inside the box only, so nothing is installed. The box has
# no route out. When its first process ends, the kernel ends all the others and drops the box's mounts.
set -euo pipefail
self=$(realpath "$0")

die() { echo "${self##*/}: $*" >&2; exit 1; }

# debs SUITE PACKAGE...: unpacks them, with their dependencies, into DIR/root, from apt's own Debian mirror.
debs() {
    local suite=$1 apt=$dir/apt mirror deb; shift
    [[ -e $dir/root/.done ]] && return
    # shellcheck disable=SC2016 # The placeholder is apt's.
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -E '/debian/?$' | sed -n 1p) ||
        die "apt has no Debian mirror"
    mkdir -p "$apt"/{lists/partial,archives/partial,none} "$dir"/root/{etc,usr}
    : >"$apt/status"
    echo '#clear APT::Update::Post-Invoke-Success; #clear DPkg::Post-Invoke;' >"$apt/conf"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg target=Packages] $mirror $suite main" >"$apt/list"
    local options=(-qq -c "$apt/conf" -o Dir::Etc::SourceList="$apt/list" -o Dir::Etc::SourceParts="$apt/none"
        -o Dir::State::Lists="$apt/lists" -o Dir::State::status="$apt/status" -o Dir::Cache="$apt"
        -o APT::Sandbox::User=root -o Acquire::Retries=3)
    apt-get "${options[@]}" update >&2
    apt-get "${options[@]}" install -y --download-only --no-install-recommends "$@" >&2
    for deb in "$apt"/archives/*.deb; do dpkg -x "$deb" "$dir/root"; done
    rm -rf "$apt"
    touch "$dir/root/.done"
}

# A pid is recorded with its start time, so that a reused one is never signalled.
started() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" { print $20 }'; }
record() { echo "$2 $(started "$2")" >"$dir/pids/$1"; }
pid() { cut -d' ' -f1 "$dir/pids/$1"; }
alive() { [[ -s $dir/pids/$1 && "$(pid "$1") $(started "$(pid "$1")")" == "$(<"$dir/pids/$1")" ]]; }
ended() { ! alive "$1"; }

# retry SECONDS COMMAND...
retry() {
    local end=$((SECONDS + $1)); shift
    until "$@" >/dev/null 2>&1; do ((SECONDS < end)) || return 1; sleep 0.1; done
}
await() { retry 120 "$@" || die "gave up waiting for: $*; see $dir/logs"; }

stop() {
    if alive "$1"; then
        kill -"${2:-TERM}" "$(pid "$1")"
        retry 20 ended "$1" || { kill -KILL "$(pid "$1")"; await ended "$1"; }
    fi
    rm -f "$dir/pids/$1"
}

enter() { entry=(nsenter -t "$(pid box)" -n -m -p -u -i --wdns="$dir" env -i HOME="$dir/home" PATH="$dir/conda/bin:/usr/sbin:/usr/bin"); }
inside() { enter; "${entry[@]}" "$@"; }

# forked NAME COMMAND...: starts unshare or nsenter in the background, and records its child.
forked() {
    local name=$1; shift
    setsid "$@" </dev/null >>"$dir/logs/$name.log" 2>&1 &
    retry 10 pgrep -P $! || die "$name did not start; see $dir/logs/$name.log"
    record "$name" "$(pgrep -P $!)"
}

# daemon NAME COMMAND...: runs it in the box, unless it is running.
daemon() { alive "$1" || { enter; forked "$1" "${entry[@]}" "${@:2}"; }; }

box() {
    alive box && return
    rm -f "$dir/ready"
    forked box unshare --net --mount --pid --uts --ipc --fork --mount-proc "$self" _init "$dir"
    await test -e "$dir/ready"
}

_init() {
    (($$ == 1)) || die "_init is for the box's first process"
    mkdir -p "$dir"/{etc/upper,etc/work,var/lib,var/log,home}
    ip link set lo up
    umount -l /var/lib/docker 2>/dev/null || true # the box's copy, which would pin other containers' mounts
    mount -t tmpfs -o mode=755 run /run
    mount -t tmpfs -o mode=755 opt /opt
    mount --bind "$dir/var/lib" /var/lib
    mount --bind "$dir/var/log" /var/log
    mount -t overlay -o "lowerdir=/etc:$dir/root/etc,upperdir=$dir/etc/upper,workdir=$dir/etc/work" etc /etc
    mount -t overlay -o "lowerdir=$dir/root/usr:/usr" usr /usr
    mount --make-rshared /
    touch "$dir/ready"
    while :; do sleep infinity & wait; done
}

cgroup_roots() { findmnt -rn -t cgroup,cgroup2 -o TARGET; }

make_cgroup() {
    local root
    for root in $(cgroup_roots); do
        mkdir -p "$root/$cgroup"
        [[ ! -e $root/cpuset.mems ]] || cp "$root"/cpuset.{cpus,mems} "$root/$cgroup"
    done
}

down() {
    end_box
    unmount
    rm -f "$dir/disk"
}

end_box() {
    local name root
    # shellcheck disable=SC2045 # Newest first, and the names are our own.
    for name in $(ls -t "$dir/pids"); do [[ $name == box ]] || stop "$name"; done
    stop box KILL
    for root in $(cgroup_roots); do
        [[ ! -d $root/$cgroup ]] || await find "$root/$cgroup" -depth -type d -delete
    done
    rm -f "$dir"/*.sock
}

# Puts DIR/data on a loop disk, whose power can be cut.
own_disk() {
    mkdir -p "$dir/data"
    [[ -e $dir/disk ]] || { truncate -s 16G "$dir/disk" && mkfs.ext4 -q "$dir/disk"; }
    mountpoint -q "$dir/data" || mount -o loop "$dir/disk" "$dir/data"
}

unmount() { ! mountpoint -q "$dir/data" || await umount "$dir/data"; }
is_detached() { [[ -z $(losetup -j "$dir/disk") ]]; }

cut_power() {
    mountpoint -q "$dir/data" || die "this engine has no disk of its own"
    # EXT4_IOC_SHUTDOWN, with EXT4_GOING_FLAGS_LOGFLUSH: the journal is written, and no file's data is.
    # With LOSE_JOURNAL=1 it is EXT4_GOING_FLAGS_NOLOGFLUSH, which loses the newest names too.
    perl -e 'open(my $disk, "<", $ARGV[0]) or die $!; ioctl($disk, 0x8004587d, my $flags = pack("L", $ARGV[1])) or die $!' \
        "$dir/data" $((1 + ${LOSE_JOURNAL:-0}))
    stop box KILL
    end_box
    unmount
    await is_detached
}

main() {
    [[ $# -ge 2 && $1 =~ ^(up|down|exec|cut|_init)$ ]] || die "usage: up DIR | down DIR | cut DIR | exec DIR COMMAND..."
    ((EUID == 0)) || die "needs root"
    dir=$(realpath -m "$2")
    [[ ! $dir =~ ^/(run|opt|etc|usr|var/lib|var/log)(/|$) ]] || die "the box hides $dir; choose another folder"
    [[ $dir =~ ^[[:alnum:]/._-]{2,80}$ ]] || die "DIR must be a plain path of at most 80 characters"
    cgroup=engine-$(sha256sum <<<"$dir" | cut -c1-12)
    case $1 in
        up) mkdir -p "$dir"/{pids,logs}; up ;;
        down) [[ ! -d $dir/pids ]] || down ;;
        cut) cut_power ;;
        exec) alive box || die "nothing is up in $dir"; inside "${@:3}" ;;
        _init) _init ;;
    esac
}

# start_docker JSON: a dockerd with those settings, which starts a containerd of its own.
start_docker() {
    box
    echo "$1" >"$dir/daemon.json"
    alive dockerd || rm -f "$dir/dockerd.pid"
    daemon dockerd dockerd --config-file "$dir/daemon.json" -H "unix://$dir/docker.sock" --data-root "$dir/data" \
        --exec-root /run/docker --pidfile "$dir/dockerd.pid" --cgroup-parent "/$cgroup" --exec-opt native.cgroupdriver=cgroupfs
    await curl -fsS -m 5 --unix-socket "$dir/docker.sock" http://localhost/_ping
    echo "export DOCKER_HOST=unix://$dir/docker.sock"
}
