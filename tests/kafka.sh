# Sourced after setup.sh. Installs Kafka's broker into the cache. DDLAKE_KAFKA then names the folder of jars.
kafka=$DDLAKE_CACHE/kafka-$(cksum <tests/connectors/kafka/pom.xml | cut -d' ' -f1)
if [[ ! -d $kafka ]] && command -v mvn >/dev/null; then
  # The folder gets its name only when it is whole.
  mvn --batch-mode --quiet --file tests/connectors/kafka/pom.xml \
    org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies -DoutputDirectory="$kafka.partial"
  mv "$kafka.partial" "$kafka"
fi
if [[ -d $kafka ]]; then export DDLAKE_KAFKA=$kafka; fi
