use arrow::array::{Array, Decimal128Array, Float32Array, Float64Array, Int32Array, Int64Array, UInt32Array};
use arrow::compute::{cast, concat_batches, take_record_batch};
use differential_deltalake_core::options::TableLocation;
use differential_deltalake_core::row::schema::timestamp;
use rand::prelude::*;

use super::*;
use crate::data_files::parquet_file::{Pages, ParquetFile};
use crate::store::Store;

/// Columns of every flat type. Each has few or many distinct values, and none, some or long stretches of nulls.
fn random_rows(rng: &mut StdRng, count: usize) -> RecordBatch {
    let decimals =
        [(9, 2), (18, 0), (25, 3), (38, 10)].map(|(precision, scale)| DataType::Decimal128(precision, scale));
    let integers = [DataType::Int8, DataType::Int16, DataType::Int32, DataType::Date32, DataType::Int64, timestamp()];
    let others = [DataType::Boolean, DataType::Float32, DataType::Float64, DataType::Utf8, DataType::Binary];
    let columns = [&decimals[..], &integers, &others].concat().into_iter().enumerate().map(|(nth, data_type)| {
        let (shift, nulls) = (*[0, 0, 30, 61, 63].choose(rng).unwrap(), rng.random_range(0..4));
        let is_ascending = rng.random_bool(0.2);
        let numbers = (0..count as i64).map(|row| {
            let is_null = [false, false, rng.random_bool(0.3), row / 700 % 2 == 1][nulls];
            let edge = [i64::MIN, i64::MAX].choose(rng).copied().filter(|_| shift == 0 && rng.random_bool(0.004));
            (!is_null).then(|| if is_ascending { row } else { edge.unwrap_or(rng.random::<i64>() >> shift) })
        });
        let numbers: Int64Array = numbers.collect();
        let cast = |array: &dyn Array| cast(array, &data_type).unwrap();
        let array: ArrayRef = match data_type {
            DataType::Decimal128(precision, _) => {
                let most = 10i128.pow(precision.into());
                let wide: Decimal128Array =
                    numbers.unary(|number| i128::from(number) * i128::from(number | 1).abs() % most);
                Arc::new(wide.with_data_type(data_type.clone()))
            }
            DataType::Int8 => cast(&numbers.unary::<_, Int8Type>(|number| number as i8)),
            DataType::Int16 => cast(&numbers.unary::<_, Int16Type>(|number| number as i16)),
            DataType::Int32 | DataType::Date32 => {
                cast(&numbers.unary::<_, Int32Type>(|number| number as i32) as &Int32Array)
            }
            DataType::Float32 => Arc::new(numbers.unary(|bits| f32::from_bits(bits as u32)) as Float32Array),
            DataType::Float64 => Arc::new(numbers.unary(|bits| f64::from_bits(bits as u64)) as Float64Array),
            DataType::Binary => cast(&arrow::compute::cast(&numbers, &DataType::Utf8).unwrap()),
            _ => cast(&numbers),
        };
        (format!("c{nth}"), array, nulls > 0)
    });
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

/// Writes rows as a sink does, and opens the file.
fn stored(rows: &RecordBatch, pages: Pages, store: &Store, path: &str) -> CheckedParquetFile {
    let mut file = ParquetFile::new(rows.schema(), None, pages).with_packed_integers(true);
    for first in (0..rows.num_rows()).step_by(8192) {
        file.write(rows.slice(first, 8192.min(rows.num_rows() - first))).unwrap();
    }
    let bytes = file.finish().unwrap().0;
    store.put_fresh_now(path, bytes.clone()).unwrap();
    store.block(CheckedParquetFile::open_by_page(store, path, bytes.len() as u64)).unwrap()
}

fn scratch_store() -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(&TableLocation::from(folder.path())).unwrap();
    (folder, store)
}

#[test]
fn the_rows_at_any_positions_are_those_that_were_written() {
    let (_folder, store) = scratch_store();
    for seed in 0..16 {
        let (mut rng, count) = (StdRng::seed_from_u64(seed), if seed == 0 { 300_000 } else { 20_000 });
        let rows = random_rows(&mut rng, count);
        let file = stored(&rows, [Pages::Small, Pages::Large][seed as usize % 2], &store, &seed.to_string());
        let firsts = (0..100).map(|_| rng.random_range(0..count as u32 - 3)).chain([0, count as u32 - 3]);
        let positions: std::collections::BTreeSet<_> = firsts.flat_map(|first| first..first + 3).collect();
        let ranges: Vec<_> = positions.iter().map(|position| *position..position + 1).collect();
        let roots = Vec::from_iter(0..rows.num_columns());
        let mut reader = PointReader::new(&file, &rows.schema(), &roots, &ranges).unwrap();
        let batches: Vec<_> = std::iter::from_fn(|| store.block(reader.next()).unwrap()).collect();
        let expected = take_record_batch(&rows, &UInt32Array::from_iter_values(positions)).unwrap();
        assert!(concat_batches(&rows.schema(), &batches).unwrap() == expected, "seed {seed}");
    }
}

#[test]
fn no_damage_to_a_page_panics() {
    let ((_folder, store), mut rng) = (scratch_store(), StdRng::seed_from_u64(0));
    let (mut decoded, mut refused) = (0, 0);
    for round in 0..4 {
        let (rows, wanted) = (random_rows(&mut rng, 20_000), Vec::from_iter((0..600).step_by(37)));
        let mut file = stored(&rows, Pages::Small, &store, &round.to_string());
        for (leaf, field) in rows.schema().fields().iter().enumerate() {
            let mut ranges = Vec::new();
            let plan = plan(&file.footer, (0, leaf), &wanted, &mut ranges).unwrap();
            let pages = store.block(file.get_byte_ranges(ranges)).unwrap();
            for _ in 0..200 {
                let (mut pages, nth) = (pages.clone(), rng.random_range(0..pages.len()));
                let mut bytes = pages[nth].to_vec();
                // Headers and lengths are at the start.
                for _ in 0..rng.random_range(1..4) {
                    let reach = bytes.len().min(if rng.random() { 48 } else { usize::MAX });
                    bytes[rng.random_range(0..reach)] = rng.random();
                }
                bytes.truncate(if rng.random_bool(0.1) { rng.random_range(0..bytes.len()) } else { usize::MAX });
                pages[nth] = bytes.into();
                match decode(&plan, &wanted, &mut pages.into_iter())
                    .and_then(|own| typed(own, field.data_type(), false))
                {
                    Some(_) => decoded += 1,
                    None => refused += 1,
                }
            }
        }
    }
    assert!(decoded > 1000 && refused > 1000, "{decoded} and {refused}");
}
