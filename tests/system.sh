# Sourced after setup.sh. Finds the programs that trace system calls, check a systemd unit, and make slow networks of
# namespaces. One that is missing is skipped, except in CI, which installs them.
has_network_tools() { hash ip ping vde_switch wirefilter 2>/dev/null; }
if [[ -n ${CI:-} ]] && ! { hash strace systemd-analyze 2>/dev/null && has_network_tools; }; then
  as_root=$( ((EUID == 0)) || echo sudo)
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
    strace systemd iproute2 iputils-ping vde-switch vde-wirefilter
fi
if strace -o /dev/null true 2>/dev/null; then DDLAKE_STRACE=$(command -v strace) && export DDLAKE_STRACE; fi
if hash systemd-analyze 2>/dev/null; then DDLAKE_SYSTEMD_ANALYZE=$(command -v systemd-analyze) && export DDLAKE_SYSTEMD_ANALYZE; fi
# Some systems do not let a user make namespaces.
if has_network_tools && unshare --map-root-user --net --mount ip tuntap add probe mode tap 2>/dev/null; then
  DDLAKE_UNSHARE=$(command -v unshare) && export DDLAKE_UNSHARE
fi
