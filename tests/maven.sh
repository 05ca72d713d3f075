# Sourced after setup.sh.

# usage: install_jars VARIABLE NAME POM
# Copies the POM's dependencies into the cache, if Maven is installed. VARIABLE then names the folder of jars.
install_jars() {
  local folder
  folder=$DDLAKE_CACHE/$2-$(cksum <"$3" | cut -d' ' -f1)
  if [[ ! -d $folder ]] && command -v mvn >/dev/null; then
    # The folder gets its name only when it is whole.
    mvn --batch-mode --quiet --file "$3" \
      org.apache.maven.plugins:maven-dependency-plugin:3.8.1:copy-dependencies -DoutputDirectory="$folder.partial"
    mv "$folder.partial" "$folder"
  fi
  if [[ -d $folder ]]; then export "$1=$folder"; fi
}
