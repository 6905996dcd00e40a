# Hooks for `step.sh` that let a command reach its own sandbox by name where the network is restricted or proxied.
# They take no arguments.

# The engine lists a container's own name only while the container is on a network.
list_own_name() {
  local name line
  read -r name </proc/sys/kernel/hostname || return
  while read -r line; do [[ " ${line//$'\t'/ } " == *" $name "* ]] && return; done </etc/hosts
  printf '127.0.1.1\t%s\n' "$name" >>/etc/hosts
} 2>/dev/null

# Prints the sandbox's own names and addresses, each after a comma. A proxy would not know them.
local_names() {
  local name address names
  read -r name </proc/sys/kernel/hostname
  printf ',%s' "$name"
  while read -r address names || [[ $address ]]; do
    names=${names%%#*}
    [[ $address =~ ^(127\.|0\.0\.0\.0$|::1$) || " ${names//$'\t'/ } " == *" $name "* ]] || continue
    read -ra names <<<"$names"
    printf ',%s' "$address" "${names[@]}"
  done </etc/hosts
} 2>/dev/null

bypass_proxy_for_local_names() {
  # A phase that needs no proxy gets these empty, since a call cannot take a variable of the container away.
  local name
  for name in {http,https,no}_proxy {HTTP,HTTPS,NO}_PROXY; do [[ ${!name-} ]] || unset "$name"; done
  [[ ${no_proxy-} ]] || return 0
  set -- "$(local_names)"
  # shellcheck disable=SC2318 # NO_PROXY is meant to start from the earlier no_proxy.
  export no_proxy+=$1 NO_PROXY="${NO_PROXY:-$no_proxy}$1"
}
