# Sourced after setup.sh. Installs Debezium's connector for PostgreSQL into the cache. DDLAKE_DEBEZIUM then names the
# folder of jars.
debezium=$DDLAKE_CACHE/debezium-$(cksum <tests/engines/debezium/pom.xml | cut -d' ' -f1)
if [[ ! -d $debezium ]] && command -v mvn >/dev/null; then
  # The folder gets its name only when it is whole.
  mvn --batch-mode --quiet --file tests/engines/debezium/pom.xml \
    org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies -DoutputDirectory="$debezium.partial"
  mv "$debezium.partial" "$debezium"
fi
if [[ -d $debezium ]]; then export DDLAKE_DEBEZIUM=$debezium; fi
