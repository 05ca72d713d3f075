# Sourced after setup.sh. Installs Kafka's broker into the cache. DDLAKE_KAFKA then names the folder of jars.
source tests/maven.sh
install_jars DDLAKE_KAFKA kafka tests/connectors/kafka/pom.xml
