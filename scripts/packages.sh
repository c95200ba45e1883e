# shellcheck shell=sh
# For scripts that install what they lack.

fail() {
    echo "$1" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

install_package() {
    command -v apt-get >/dev/null || fail "Install $1, so that \`$2\` is on your PATH."
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$1"
}
