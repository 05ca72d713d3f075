//! The Spark SQL of a table's constraints, generated columns and defaults.
//!
//! Other engines rely on these expressions, so a value must be exactly the one that Spark gives in ANSI mode and in UTC.
//! Each operator and function is therefore accepted only for the types at which that holds. Everything else is refused.

mod coercion;
mod functions;
mod numbers;
mod parse;
mod patterns;
mod translate;

use std::sync::Arc;

use arrow::array::{ArrayRef, TimestampMicrosecondArray};
use arrow::datatypes::{DataType, Fields};
use datafusion_common::DataFusionError;
use differential_deltalake_core::row::schema::timestamp;

use crate::expression::Expression;
use translate::Translator;

pub struct SparkExpression {
    expression: Expression,
    columns: Vec<usize>,
    reads_clock: bool,
}

fn describe(error: DataFusionError) -> String {
    error.find_root().message().into_owned()
}

impl SparkExpression {
    /// An expression over `fields`, whose value is cast to `result`. The error names what is not supported.
    pub fn new(sql: &str, fields: &Fields, result: &DataType) -> Result<Self, String> {
        let mut translator = Translator::new(fields);
        let expression = parse::parse(sql).and_then(|parsed| translator.translate(&parsed)).map_err(describe)?;
        let expression = match (expression.data_type(), result) {
            (own, DataType::Boolean) if !own.is_null() && own != result => return Err("it is not a condition".into()),
            _ => coercion::cast(expression, result).map_err(describe)?,
        };
        Ok(Self { expression, columns: translator.columns.into_iter().collect(), reads_clock: translator.reads_clock })
    }

    /// The positions of the fields that it reads.
    pub fn columns(&self) -> &[usize] {
        &self.columns
    }

    /// `columns` has an array for each field, of which only those that it reads need the field's type.
    pub fn evaluate(&self, columns: &[ArrayRef], rows: usize) -> Result<ArrayRef, String> {
        let now = || TimestampMicrosecondArray::from_value(chrono::Utc::now().timestamp_micros(), rows);
        let now = self.reads_clock.then(|| Arc::new(now().with_data_type(timestamp())) as ArrayRef);
        let columns: Vec<_> = columns.iter().cloned().chain(now).collect();
        self.expression.evaluate_columns(&columns, rows).map_err(describe)
    }
}

#[cfg(test)]
mod tests {
    use arrow::array::new_null_array;
    use arrow::datatypes::Field;
    use rand::prelude::*;

    use super::*;

    const SAMPLE: &str = r"CASE WHEN n BETWEEN - 1 AND 2L OR s . t IN ( 'a\n' , NULL ) THEN round ( d / 3 , 1 ) * 1.5BD END > 1e3 AND s . t RLIKE '^[a-c]\\d{2}(?:x|y)$' AND substring ( `s` . t , n , 2 ) IS DISTINCT FROM date_format ( current_date ( ) + INTERVAL 1 DAY , 'yyyy' )";

    fn fields() -> Fields {
        let inner = DataType::Struct(vec![Field::new("t", DataType::Utf8, true)].into());
        let types = [("n", DataType::Int32), ("d", DataType::Decimal128(9, 2)), ("s", inner)];
        types.map(|(name, data_type)| Field::new(name, data_type, true)).into_iter().collect()
    }

    #[test]
    fn fuzzed_expressions_cause_no_panic() {
        let (words, fields, mut accepted): (Vec<_>, _, _) =
            (SAMPLE.split(' ').map(String::from).collect(), fields(), 0);
        let nulls: Vec<_> = fields.iter().map(|field| new_null_array(field.data_type(), 2)).collect();
        for seed in 0..3000 {
            let (mut rng, mut own) = (StdRng::seed_from_u64(seed), words.clone());
            let at = rng.random_range(0..own.len() - 2);
            if seed % 2 == 0 {
                own.splice(at..at + rng.random_range(0..3), words.choose(&mut rng).cloned());
            } else {
                let letter = SAMPLE.chars().chain(['é']).choose(&mut rng).unwrap();
                let place = rng.random_range(0..=own[at].len());
                own[at].insert(place, letter);
            }
            if let Ok(expression) = SparkExpression::new(&own.join(" "), &fields, &DataType::Boolean) {
                assert_eq!(expression.evaluate(&nulls, 2).map_or(2, |values| values.len()), 2);
                accepted += 1;
            }
        }
        assert!((50..2500).contains(&accepted), "{accepted}");
    }

    #[test]
    fn a_huge_expression_is_refused() {
        for sql in ["n > 0 OR ".repeat(200) + "true", "n + ".repeat(100_000) + "1 > 0", "(".repeat(100_000)] {
            assert!(SparkExpression::new(&sql, &fields(), &DataType::Boolean).is_err());
        }
    }
}
