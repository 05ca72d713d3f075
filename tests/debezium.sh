# Sourced after setup.sh. Installs Debezium's connector for PostgreSQL into the cache, and finds PostgreSQL, which CI
# installs from Debian. DDLAKE_DEBEZIUM then names the folder of jars, and DDLAKE_POSTGRES that of the server's programs.
debezium=$DDLAKE_CACHE/debezium-$(cksum <tests/engines/debezium/pom.xml | cut -d' ' -f1)
if [[ ! -d $debezium ]] && command -v mvn >/dev/null; then
  # The folder gets its name only when it is whole.
  mvn --batch-mode --quiet --file tests/engines/debezium/pom.xml \
    org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies -DoutputDirectory="$debezium.partial"
  mv "$debezium.partial" "$debezium"
fi
if [[ -d $debezium ]]; then export DDLAKE_DEBEZIUM=$debezium; fi

if [[ -n ${CI:-} ]] && ! compgen -G '/usr/lib/postgresql/*/bin/postgres' >/dev/null; then
  as_root=$( ((EUID == 0)) || echo sudo)
  $as_root apt-get update --quiet
  $as_root env DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends postgresql
fi
for postgres in /usr/lib/postgresql/*/bin/postgres; do
  if [[ -x $postgres ]]; then export DDLAKE_POSTGRES=${postgres%/postgres}; fi
done
