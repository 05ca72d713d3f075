//! The parameters of a connection, from a URL, the environment and the password file, as libpq finds them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use differential_deltalake_core::error::{Result, bail, error, suggestion};
use percent_encoding::percent_decode_str;

/// Each parameter, and the variable that gives its default.
const PARAMETERS: [(&str, &str); 17] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcrl", "PGSSLCRL"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("sslpassword", ""),
];

/// Where Debian's and Red Hat's servers have their sockets.
const SOCKET_FOLDER: &str = "/var/run/postgresql";

/// It has no `Debug`, since it may hold a password.
#[derive(Clone, PartialEq, Eq)]
pub struct Parameters(BTreeMap<String, String>);

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}

impl Parameters {
    /// Parses a URL. Also returns its `table` parameter, which is ours. No error repeats any part of the URL.
    pub fn parse(url: &str) -> Result<(Self, Option<String>)> {
        Self::parse_with(url, |name| std::env::var(name).ok())
    }

    fn parse_with(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<(Self, Option<String>)> {
        let malformed = || {
            error!(
                Options,
                "the database's URL is malformed; write postgres://USER@HOST:PORT/DATABASE, with one host, and \
                 percent-encode any @, / or ? in a password"
            )
        };
        let (_, rest) = url.split_once("://").filter(|_| super::super::is_url(url)).ok_or_else(malformed)?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, address) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (host, port) = address.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')).unwrap_or((address, ""));
        if host.contains(',') || database.contains('@') {
            return Err(malformed());
        }
        let host = host.trim_start_matches('[').trim_end_matches(']');
        let parts = [("user", user), ("password", password), ("host", host), ("port", port), ("dbname", database)];
        let mut all: BTreeMap<_, _> = parts.into_iter().map(|(name, value)| (name.to_owned(), decode(value))).collect();
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').ok_or_else(malformed)?;
            let known = || PARAMETERS.iter().map(|(name, _)| *name).chain(["table"]);
            if !known().any(|own| own == name) {
                let (near, all) = (suggestion(name, known()), known().collect::<Vec<_>>().join(", "));
                bail!(Options, "the database's URL has an unknown parameter{near}; use only {all}");
            }
            all.insert(name.into(), decode(value));
        }
        all.retain(|_, value| !value.is_empty());
        let defaults = PARAMETERS.iter().filter(|(_, own)| !own.is_empty());
        for (name, value) in defaults.filter_map(|(name, own)| Some((name, variable(own)?))) {
            all.entry(name.to_string()).or_insert(value);
        }
        all.retain(|_, value| !value.is_empty());
        let user = all.get("user").cloned().or_else(|| variable("USER").or_else(|| variable("LOGNAME")));
        let user = user.ok_or_else(|| error!(Options, "the database's URL names no user; write postgres://USER@…"))?;
        let host = all.get("hostaddr").cloned().unwrap_or(SOCKET_FOLDER.into());
        for (name, default) in [("user", &user), ("dbname", &user), ("host", &host), ("port", &"5432".to_owned())] {
            all.entry(name.into()).or_insert(default.clone());
        }
        all["port"].parse::<u16>().map_err(|_| malformed())?;
        let table = all.remove("table");
        Ok((Self(all), table))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    /// One of the parameters that always have a value: `host`, `port`, `dbname` and `user`.
    pub fn of(&self, name: &str) -> &str {
        self.get(name).unwrap_or_default()
    }

    /// The file that a parameter names, or else the one at `default` in the home folder.
    pub fn file(&self, name: &str, default: &str) -> PathBuf {
        self.get(name).map_or_else(|| std::env::home_dir().unwrap_or_default().join(default), PathBuf::from)
    }

    pub fn password(&self) -> Result<String> {
        use std::os::unix::fs::PermissionsExt;
        if let Some(password) = self.get("password") {
            return Ok(password.into());
        }
        let path = self.file("passfile", ".pgpass");
        if std::fs::metadata(&path).is_ok_and(|own| own.permissions().mode() & 0o077 != 0) {
            bail!(Options, "others may read the password file {}, so it is not used; give it mode 600", path.display());
        }
        std::fs::read_to_string(&path).ok().and_then(|lines| self.password_in(&lines)).ok_or_else(|| {
            error!(Options, "the server asks for a password; set PGPASSWORD, or add a line to {}", path.display())
        })
    }

    fn password_in(&self, lines: &str) -> Option<String> {
        let host = Some(self.of("host")).filter(|host| *host != SOCKET_FOLDER).unwrap_or("localhost");
        let own = [host, self.of("port"), self.of("dbname"), self.of("user")];
        lines.lines().filter(|line| !line.starts_with('#')).find_map(|line| {
            let (mut fields, mut letters) = (vec![String::new()], line.chars());
            while let Some(letter) = letters.next() {
                match letter {
                    ':' => fields.push(String::new()),
                    '\\' => fields.last_mut()?.push(letters.next().unwrap_or('\\')),
                    _ => fields.last_mut()?.push(letter),
                }
            }
            own.iter().zip(&fields).all(|(own, field)| field == "*" || field == own).then(|| fields.get(4).cloned())?
        })
    }
}

/// The URL, without its password.
impl std::fmt::Display for Parameters {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [user, host, port, database] = ["user", "host", "port", "dbname"].map(|name| self.of(name));
        let host = if host.contains(':') { format!("[{host}]") } else { host.replace('/', "%2F") };
        write!(f, "postgres://{user}@{host}:{port}/{database}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<(Parameters, Option<String>)> {
        Parameters::parse_with(url, |name| ["USER", "PGPORT"].contains(&name).then(|| "7".into()))
    }

    #[test]
    fn a_url_is_completed_from_the_environment() {
        for (url, shown) in [
            ("postgres://ann:a%40b@db.example:1/shop?sslmode=require", "postgres://ann@db.example:1/shop"),
            ("postgresql://[::1]", "postgres://7@[::1]:7/7"),
            ("postgres:///shop?host=/tmp&user=bo", "postgres://bo@%2Ftmp:7/shop"),
        ] {
            assert_eq!(parse(url).unwrap().0.to_string(), shown);
        }
        let (parameters, table) = parse("postgres://ann:a%40b@h/d?table=a.b").unwrap();
        assert_eq!((parameters.password().unwrap(), table), ("a@b".into(), Some("a.b".into())));
    }

    #[test]
    fn a_malformed_url_is_refused_without_its_password() {
        for url in
            ["postgres://a:se/cret@h/d", "postgres://a:se?cret=@h/d", "postgres://a:12?cret@h/d", "mysql://a:cret@h"]
        {
            assert!(!parse(url).err().unwrap().to_string().contains("cret"), "{url}");
        }
    }

    #[test]
    fn the_first_matching_line_of_the_password_file_counts() {
        let (parameters, _) = parse("postgres://ann@h:1/shop").unwrap();
        let lines = "#*:*:*:*:no\nh:1\nh:2:*:*:no\n*:1:shop:ann:a\\:b\\\\\n*:*:*:*:no";
        assert_eq!(parameters.password_in(lines).as_deref(), Some("a:b\\"));
    }
}
