# Sourced after setup.sh. Installs Debezium's connector for PostgreSQL into the cache. DDLAKE_DEBEZIUM then names the
# folder of jars.
source tests/maven.sh
install_jars DDLAKE_DEBEZIUM debezium tests/engines/debezium/pom.xml
