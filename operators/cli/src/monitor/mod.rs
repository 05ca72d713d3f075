//! `ddlake monitor`: a web page and a webhook that need nothing but the tables.
//!
//! ```text
//! a thread for each table ─► TableView ─► the page, rendered on each request
//!                               └───────► the alarm ─► the webhook
//! ```
//!
//! Only a table's own thread waits for its store, so a store that hangs is reported like any other problem.

mod advisor;
mod alarm;
mod display;
mod page;
mod runs;
mod view;
mod watcher;

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use advisor::Advisor;
pub use alarm::Webhook;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::TableLocation;
use differential_deltalake_dataflow::metrics::http::{self, TEXT, reply};
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::store::Store;
use hyper::http::request::Parts;
use hyper::{Response, StatusCode, header};
use view::TableView;
use watcher::TableWatcher;

pub struct Monitor {
    pub tables: Vec<TableLocation>,
    pub listen: String,
    /// How often the tables are read.
    pub every: Duration,
    pub stall_after: Duration,
    pub webhook: Option<Webhook>,
}

struct WatchedTable {
    latest: Mutex<Arc<TableView>>,
    advisor: Advisor,
}

impl WatchedTable {
    fn lock(&self) -> MutexGuard<'_, Arc<TableView>> {
        self.latest.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn views(tables: &[Arc<WatchedTable>]) -> Vec<Arc<TableView>> {
    tables.iter().map(|table| table.lock().clone()).collect()
}

impl Monitor {
    /// Starts threads that run until the process ends, and returns the page's address.
    pub fn start(self) -> Result<SocketAddr> {
        let (every, stall_after, mut tables) = (self.every, self.stall_after, Vec::new());
        let (listener, address) = http::bind(&self.listen)?;
        for location in &self.tables {
            let store = Store::open(location).map_err(|error| error.at(location))?;
            if store.log.needs_creation() {
                return Err(store.no_table().at(location));
            }
            let view = TableView::new(location.to_string(), every, stall_after);
            let advisor = Advisor::spawn(location.clone())?;
            let shared = Arc::new(WatchedTable { latest: Mutex::new(Arc::new(view.clone())), advisor });
            tables.push(shared.clone());
            let mut watcher = TableWatcher::new(store, view);
            runtime::spawn("ddlake-watch", move || {
                loop {
                    let view = Arc::new(watcher.refresh());
                    view.publish();
                    *shared.lock() = view;
                    std::thread::sleep(every);
                }
            })?;
        }
        let (watched, mut alarm) = (tables.clone(), alarm::Alarm::new(self.webhook));
        runtime::spawn("ddlake-alarm", move || {
            loop {
                for view in views(&watched) {
                    alarm.evaluate(&view, runtime::now());
                }
                alarm.deliver();
                std::thread::sleep(every);
            }
        })?;
        let is_loopback = address.ip().is_loopback();
        http::serve(listener, move |request| handle_request(request, &tables, is_loopback), || {})?;
        Ok(address)
    }
}

fn handle_request(request: &Parts, tables: &[Arc<WatchedTable>], is_loopback: bool) -> Response<String> {
    let host = request
        .headers
        .get(header::HOST)
        .and_then(|host| host.to_str().ok()?.parse::<hyper::http::uri::Authority>().ok());
    let is_own =
        |host: &str| host.eq_ignore_ascii_case("localhost") || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    // Guard against DNS rebinding, by which another site's script reaches loopback under that site's name.
    if is_loopback && host.is_some_and(|host| !is_own(host.host())) {
        return reply(StatusCode::FORBIDDEN, TEXT, "Open this page as localhost, or by its address.\n");
    }
    match request.uri.path() {
        "/" => {
            let query = page::PageQuery::parse(request.uri.query().unwrap_or_default());
            let page = page::render(&views(tables), |nth| tables[nth].advisor.review(), query, runtime::now());
            reply(StatusCode::OK, "text/html; charset=utf-8", page)
        }
        "/page.css" => reply(StatusCode::OK, "text/css", include_str!("page/page.css")),
        "/page.js" => reply(StatusCode::OK, "text/javascript", include_str!("page/page.js")),
        _ => reply(StatusCode::NOT_FOUND, TEXT, "There is only the page at / here.\n"),
    }
}
