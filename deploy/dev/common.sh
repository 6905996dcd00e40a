# Shared by the scripts that set up a development machine.

say() { echo "$*" >&2; }

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Debian or Ubuntu, with root or sudo.
can_install() {
  command -v apt-get >/dev/null || return
  ((EUID == 0)) || sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }
}

# Tools are installed side by side, but apt refuses a second run, and micromamba's runs share a cache.
one_at_a_time() { # NAME COMMAND...
  { flock 6 && "${@:2}" 6>&-; } 6>>"${TMPDIR:-/tmp}/trialyard-$1-$EUID.lock"
}
command -v flock >/dev/null || one_at_a_time() { "${@:2}"; }

install_packages() {
  say "Installing $* with apt."
  one_at_a_time apt as_root apt-get update -qq >&2
  one_at_a_time apt as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

unpack_packages() { # FOLDER PACKAGE...
  local scratch package
  scratch=$(mktemp -d)
  one_at_a_time apt as_root apt-get update -qq >&2
  (cd "$scratch" && one_at_a_time apt apt-get download -qq "${@:2}" 2>/dev/null) &&
    for package in "$scratch"/*.deb; do dpkg-deb --extract "$package" "$1"; done
  rm -r "$scratch"
}

engine_answers() { docker version >/dev/null 2>&1; }

has_postgres() { command -v initdb >/dev/null || compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; }

# shellcheck disable=SC2034  # The scripts that source this file use it.
base_image=debian:bookworm-slim
