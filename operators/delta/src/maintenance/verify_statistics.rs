//! Checks a file's statistics against its rows. A wrong one makes readers skip rows in silence.

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Scalar, TimestampMicrosecondArray};
use arrow::compute::kernels::cmp::{gt, lt};
use arrow::compute::{is_null, nullif};
use arrow::datatypes::{DataType, Fields, Float32Type, Float64Type, TimestampMicrosecondType};
use differential_deltalake_core::row::conform::show;
use serde_json::value::RawValue;

use crate::data_files::statistics::{StatisticsObject, bound, object};

/// What the log says of one flat column.
struct Claim {
    name: String,
    /// The way to it through structs.
    path: Vec<usize>,
    /// The lower and the upper. One that cannot be parsed is of no use to a reader either.
    bounds: [Option<ArrayRef>; 2],
    nulls: Option<u64>,
    nulls_seen: u64,
}

pub struct Claims {
    claims: Vec<Claim>,
    /// Whether the counts are of exactly the live rows.
    exact: bool,
    rows: u64,
}

impl Claims {
    /// `None` if the statistics are no JSON object.
    pub fn parse(stats: &str, logical: &Fields, physical: &Fields, has_vector: bool) -> Option<Self> {
        let all: StatisticsObject = serde_json::from_str(stats).ok()?;
        let tight = all.get("tightBounds").is_none_or(|tight| tight.get() == "true");
        let mut claims = Self { claims: Vec::new(), exact: tight && !has_vector, rows: 0 };
        claims.collect(
            logical,
            physical,
            ["minValues", "maxValues", "nullCount"].map(|name| all.get(name).copied()),
            ("", &[]),
        );
        Some(claims)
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
                    self.claims.push(Claim {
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

    /// Takes in live rows, and describes the first that lies outside its bounds.
    pub fn see(&mut self, columns: &[ArrayRef]) -> Option<String> {
        self.rows += columns[0].len() as u64;
        let mut first = None;
        for claim in &mut self.claims {
            let inner =
                |array: ArrayRef, at: &usize| nullif(array.as_struct().column(*at), &is_null(&array).ok()?).ok();
            let Some(values) = claim.path[1..].iter().try_fold(columns[claim.path[0]].clone(), inner) else { continue };
            claim.nulls_seen += values.null_count() as u64;
            for (bound, is_upper) in claim.bounds.iter().zip([false, true]) {
                let Some((bound, row)) =
                    bound.as_ref().and_then(|bound| Some((bound, outside(&values, bound, is_upper)?)))
                else {
                    continue;
                };
                let (side, value) = (if is_upper { "maximum" } else { "minimum" }, show(&values, row));
                first.get_or_insert(format!(
                    "`{}` holds {value}, and the log says that its {side} is {}",
                    claim.name,
                    show(bound, 0)
                ));
            }
        }
        first
    }

    /// After all rows, describes the first count of nulls that is wrong.
    pub fn wrong_count(&self, rows_in_file: u64) -> Option<String> {
        let is_wrong = |claim: &&Claim| match claim.nulls {
            Some(nulls) if self.exact => nulls != claim.nulls_seen,
            // Beside dead rows, a count says something only if it is none or all.
            Some(nulls) => {
                (nulls == 0 && claim.nulls_seen > 0) || (nulls == rows_in_file && claim.nulls_seen < self.rows)
            }
            None => false,
        };
        let Claim { name, nulls, nulls_seen, .. } = self.claims.iter().find(is_wrong)?;
        Some(format!("`{name}` holds {nulls_seen} nulls, and the log says {}", nulls.unwrap_or_default()))
    }
}

/// The first row beyond a bound, allowing for what writers may cut off it.
fn outside(values: &ArrayRef, bound: &ArrayRef, is_upper: bool) -> Option<usize> {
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
        // Arrow's own order of floats tells the zeros apart, and bounds leave NaN out.
        (DataType::Float32 | DataType::Float64, _) => {
            let double = |array: &ArrayRef| match array.as_primitive_opt::<Float32Type>() {
                Some(floats) => floats.unary::<_, Float64Type>(f64::from),
                None => array.as_primitive().clone(),
            };
            // A float column that was widened has the bounds that it had as floats.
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
