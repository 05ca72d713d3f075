# Sourced after setup.sh. Finds the programs that trace system calls and make network namespaces. One that is missing
# is skipped, except in CI, which installs them.
if [[ -n ${CI:-} ]] && ! { command -v strace && command -v ip; } >/dev/null; then
  as_root=$( ((EUID == 0)) || echo sudo)
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends strace iproute2
fi
if strace -o /dev/null true 2>/dev/null; then DDLAKE_STRACE=$(command -v strace) && export DDLAKE_STRACE; fi
# Some systems do not let a user make namespaces.
if unshare --map-root-user --net --mount ip link add name probe type bridge 2>/dev/null; then
  DDLAKE_UNSHARE=$(command -v unshare) && export DDLAKE_UNSHARE
fi
