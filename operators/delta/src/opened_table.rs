//! The location of a table that a program has opened with `deltalake`.

use deltalake::DeltaTable;
use differential_deltalake_core::options::TableLocation;
use percent_encoding::percent_decode_str;

/// Lets an open [`DeltaTable`] name a sink, a source or a command's table, as in `SinkOptions::new(table.location())`.
pub trait DeltaTableLocation {
    /// The table's location, with the store and the credentials that it was opened with.
    fn location(&self) -> TableLocation;
}

impl DeltaTableLocation for DeltaTable {
    fn location(&self) -> TableLocation {
        let url = self.table_url();
        // The local store of `deltalake` does not sync its files.
        if url.scheme() == "file" {
            return TableLocation::new(url.as_str());
        }
        let folder = percent_decode_str(url.path()).decode_utf8_lossy();
        TableLocation::in_store(self.log_store().root_object_store(None), folder)
    }
}
