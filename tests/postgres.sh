# Sourced after setup.sh. Finds PostgreSQL, which CI installs from Debian. DDLAKE_POSTGRES then names the folder of the
# server's programs.
if [[ -n ${CI:-} ]] && ! compgen -G '/usr/lib/postgresql/*/bin/postgres' >/dev/null; then
  as_root=$( ((EUID == 0)) || echo sudo)
  $as_root apt-get update --quiet
  $as_root env DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends postgresql
fi
for postgres in /usr/lib/postgresql/*/bin/postgres; do
  if [[ -x $postgres ]]; then export DDLAKE_POSTGRES=${postgres%/postgres}; fi
done
