//! Checks a file's statistics against its rows. Wrong statistics make readers skip rows silently.

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Scalar, TimestampMicrosecondArray};
use arrow::compute::kernels::cmp::{gt, lt};
use arrow::compute::{is_null, nullif};
use arrow::datatypes::{DataType, Fields, Float32Type, Float64Type, TimestampMicrosecondType};
use differential_deltalake_core::row::conform::show;
use serde_json::value::RawValue;

use crate::data_files::statistics::{StatisticsObject, bound, object};

/// The statistics that the log has for one flat column.
struct LoggedColumnStatistics {
    name: String,
    /// The column's position at each level of nested structs.
    path: Vec<usize>,
    /// The lower and upper bound. A bound that cannot be parsed is not checked, since no reader can use it either.
    bounds: [Option<ArrayRef>; 2],
    nulls: Option<u64>,
    nulls_seen: u64,
}

pub struct StatisticsChecker {
    columns: Vec<LoggedColumnStatistics>,
    /// Whether the counts are of exactly the live rows.
    exact: bool,
    rows: u64,
}

impl StatisticsChecker {
    /// `None` if the statistics are not a JSON object.
    pub fn parse(stats: &str, logical: &Fields, physical: &Fields, has_vector: bool) -> Option<Self> {
        let all: StatisticsObject = serde_json::from_str(stats).ok()?;
        let tight = all.get("tightBounds").is_none_or(|tight| tight.get() == "true");
        let mut checker = Self { columns: Vec::new(), exact: tight && !has_vector, rows: 0 };
        checker.collect(
            logical,
            physical,
            ["minValues", "maxValues", "nullCount"].map(|name| all.get(name).copied()),
            ("", &[]),
        );
        Some(checker)
    }

    fn collect(
        &mut self,
        logical: &Fields,
        physical: &Fields,
        json: [Option<&RawValue>; 3],
        (prefix, path): (&str, &[usize]),
    ) {
        let all = json.map(object);
        for (at, (field, physical)) in logical.iter().zip(physical).enumerate() {
            let own @ [min, max, nulls] = all.each_ref().map(|members| members.get(physical.name()).copied());
            let (name, path) = (format!("{prefix}{}", field.name()), [path, &[at]].concat());
            match (field.data_type(), physical.data_type()) {
                (DataType::Struct(logical), DataType::Struct(physical)) => {
                    self.collect(logical, physical, own, (&format!("{name}."), &path))
                }
                (flat, _) if !flat.is_nested() => {
                    let bounds = [min, max].map(|json| bound(json?, flat));
                    self.columns.push(LoggedColumnStatistics {
                        name,
                        path,
                        bounds,
                        nulls: nulls.and_then(|nulls| nulls.get().parse().ok()),
                        nulls_seen: 0,
                    });
                }
                _ => {}
            }
        }
    }

    /// Counts a batch of live rows, and describes the first value that lies outside its bounds.
    pub fn check_rows(&mut self, columns: &[ArrayRef]) -> Option<String> {
        self.rows += columns[0].len() as u64;
        let mut first = None;
        for column in &mut self.columns {
            let inner =
                |array: ArrayRef, at: &usize| nullif(array.as_struct().column(*at), &is_null(&array).ok()?).ok();
            let Some(values) = column.path[1..].iter().try_fold(columns[column.path[0]].clone(), inner) else {
                continue;
            };
            column.nulls_seen += values.null_count() as u64;
            for (bound, is_upper) in column.bounds.iter().zip([false, true]) {
                let Some((bound, row)) =
                    bound.as_ref().and_then(|bound| Some((bound, first_out_of_bounds(&values, bound, is_upper)?)))
                else {
                    continue;
                };
                let (side, value) = (if is_upper { "maximum" } else { "minimum" }, show(&values, row));
                first.get_or_insert(format!(
                    "`{}` holds {value}, and the log says that its {side} is {}",
                    column.name,
                    show(bound, 0)
                ));
            }
        }
        first
    }

    /// Describes the first null count that is wrong. Call it after the last batch.
    pub fn wrong_count(&self, rows_in_file: u64) -> Option<String> {
        let is_wrong = |column: &&LoggedColumnStatistics| match column.nulls {
            Some(nulls) if self.exact => nulls != column.nulls_seen,
            // If the counts may include deleted rows, only "no nulls" and "all nulls" can be checked.
            Some(nulls) => {
                (nulls == 0 && column.nulls_seen > 0) || (nulls == rows_in_file && column.nulls_seen < self.rows)
            }
            None => false,
        };
        let LoggedColumnStatistics { name, nulls, nulls_seen, .. } = self.columns.iter().find(is_wrong)?;
        Some(format!("`{name}` holds {nulls_seen} nulls, and the log says {}", nulls.unwrap_or_default()))
    }
}

/// The first row beyond a bound, allowing for writers that truncate bounds.
fn first_out_of_bounds(values: &ArrayRef, bound: &ArrayRef, is_upper: bool) -> Option<usize> {
    let beyond: BooleanArray = match (values.data_type(), is_upper) {
        (DataType::Timestamp(..), true) => {
            let last = bound.as_primitive::<TimestampMicrosecondType>().value(0).saturating_add(999);
            let values: &TimestampMicrosecondArray = values.as_primitive();
            BooleanArray::from_unary(values, |value| value > last)
        }
        (DataType::Utf8, true) => {
            let max = bound.as_string::<i32>().value(0);
            BooleanArray::from_unary(values.as_string::<i32>(), |value| value > max && !value.starts_with(max))
        }
        // Arrow's float order distinguishes -0.0 from 0.0 and includes NaN, which bounds leave out.
        (DataType::Float32 | DataType::Float64, _) => {
            let double = |array: &ArrayRef| match array.as_primitive_opt::<Float32Type>() {
                Some(floats) => floats.unary::<_, Float64Type>(f64::from),
                None => array.as_primitive().clone(),
            };
            // A column that was widened from float to double still has its float bounds.
            let bound = double(bound).value(0);
            let differs = |value: f64| value as f32 != bound as f32 || f64::from(value as f32) != value;
            BooleanArray::from_unary(&double(values), |value| {
                (if is_upper { value > bound } else { value < bound }) && differs(value)
            })
        }
        (_, true) => gt(values, &Scalar::new(bound)).ok()?,
        (_, false) => lt(values, &Scalar::new(bound)).ok()?,
    };
    beyond.iter().position(|beyond| beyond == Some(true))
}
