# Sourced in CI. Installs OpenSSL's headers, which the connectors are built with.
if ! pkg-config --exists openssl zlib 2>/dev/null; then
  as_root=$( ((EUID == 0)) || echo sudo)
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends libssl-dev zlib1g-dev pkg-config
fi
