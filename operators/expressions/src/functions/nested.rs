//! Functions of lists and maps. Most are DataFusion's.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Int64Array, ListArray, ListBuilder, StringBuilder, UInt64Array, new_empty_array,
};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{interleave, take};
use arrow::datatypes::DataType::{self, Int64, List, Map, Struct, Utf8};
use arrow::datatypes::{Field, Int64Type};
use datafusion_common::{Result, exec_err, plan_err};
use datafusion_expr::ScalarUDF;
use datafusion_functions_nested as of_datafusion;

use super::conditional::unified;
use super::{Rule, call, call_datafusion, exactly, typed};
use crate::casts::{cast, convert};
use crate::comparison::{comparable, equal, sort_key};
use crate::expression::Expression;
use crate::types::{common, compared, standard};

/// These stand for a row of each item of a list, which an operator makes. The last is the item's position, from 1.
pub const EXPLODE: &str = "explode";
pub const EXPLODE_OUTER: &str = "explode_outer";
pub const EXPLODE_POSITION: &str = "position in list";

pub const RULES: &[(&str, Rule)] = &[
    ("array", array),
    ("array_append", |arguments| call_datafusion(&of_datafusion::concat::array_append_udf(), with_item(arguments)?)),
    ("array_concat", |arguments| call_datafusion(&of_datafusion::concat::array_concat_udf(), same_lists(arguments)?)),
    ("array_contains", |arguments| comparing(of_datafusion::array_has::array_has_udf(), with_item(arguments)?)),
    ("array_distinct", |arguments| comparing(of_datafusion::set_ops::array_distinct_udf(), arguments)),
    ("array_max", |arguments| comparing(of_datafusion::min_max::array_max_udf(), arguments)),
    ("array_min", |arguments| comparing(of_datafusion::min_max::array_min_udf(), arguments)),
    ("array_slice", |arguments| {
        call_datafusion(&of_datafusion::extract::array_slice_udf(), exactly::<3>(arguments)?.into())
    }),
    ("array_sort", |arguments| {
        let [list] = exactly(arguments)?;
        comparing(
            of_datafusion::sort::array_sort_udf(),
            vec![list, Expression::literal("ASC"), Expression::literal("NULLS LAST")],
        )
    }),
    ("array_to_string", |arguments| {
        let [list, separator] = exactly(arguments)?;
        let texts = map_items(list, &Utf8)?;
        call_datafusion(&of_datafusion::string::array_to_string_udf(), vec![texts, separator])
    }),
    ("element_at", element_at),
    ("flatten", |arguments| call_datafusion(&of_datafusion::flatten::flatten_udf(), arguments)),
    ("map", map),
    ("map_entries", |arguments| call_datafusion(&of_datafusion::map_entries::map_entries_udf(), arguments)),
    ("map_keys", |arguments| call_datafusion(&of_datafusion::map_keys::map_keys_udf(), arguments)),
    ("map_values", |arguments| call_datafusion(&of_datafusion::map_values::map_values_udf(), arguments)),
    ("size", size),
    ("string_split", split),
];

pub const SYNTAX: &[(&str, Rule)] = &[
    ("[]", |arguments| match arguments.first().map(Expression::data_type) {
        Some(Struct(_)) => call("get_field", exactly::<2>(arguments)?),
        Some(Map(..)) => element_at(arguments),
        _ => plan_err!(
            "`list[1]` is the second item in Spark and the first in DuckDB, so it needs `element_at`, which counts from 1"
        ),
    }),
    (EXPLODE, |arguments| explode(arguments, None)),
    (EXPLODE_OUTER, |arguments| explode(arguments, None)),
    (EXPLODE_POSITION, |arguments| explode(arguments, Some(Int64))),
];

fn item_type(list: &Expression) -> Result<DataType> {
    match list.data_type() {
        List(item) => Ok(item.data_type().clone()),
        Map(..) => plan_err!("it takes a list, such as `map_entries` gives"),
        _ => plan_err!("it takes a list"),
    }
}

fn explode(arguments: Vec<Expression>, result: Option<DataType>) -> Result<Expression> {
    let [list] = exactly(arguments)?;
    let result = result.unwrap_or(item_type(&list)?);
    Ok(Expression::of_arrays(vec![list], result, |_| exec_err!("only the list of a SELECT can explode")))
}

/// Casts a list's items as CAST does a value.
fn map_items(list: Expression, to: &DataType) -> Result<Expression> {
    let (item, to) = (Arc::new(Field::new_list_field(to.clone(), true)), to.clone());
    if list.data_type().is_null() {
        return cast(list, &List(item));
    }
    let can_fail = cast(Expression::column(0, item_type(&list)?), &to)?.can_fail();
    let mapped = Expression::of_arrays(vec![list], List(item.clone()), move |values| {
        let (_, ends, items, nulls) = values[0].as_list::<i32>().clone().into_parts();
        Ok(Arc::new(ListArray::try_new(item.clone(), ends, convert(&items, &to)?, nulls)?))
    });
    Ok(if can_fail { mapped } else { mapped.infallible() })
}

/// Gives lists one type. A null counts as an empty list, as in DuckDB.
fn same_lists(lists: Vec<Expression>) -> Result<Vec<Expression>> {
    let items = lists.iter().filter(|own| !own.data_type().is_null()).map(item_type).collect::<Result<Vec<_>>>()?;
    let item = common(&items)?;
    lists
        .into_iter()
        .map(|list| call("coalesce", [map_items(list, &item)?, map_items(array(Vec::new())?, &item)?]))
        .collect()
}

/// Gives a list and an item their common type.
fn with_item(arguments: Vec<Expression>) -> Result<Vec<Expression>> {
    let [list, item] = exactly(arguments)?;
    let both = common([&item_type(&list)?, item.data_type()])?;
    Ok(vec![map_items(list, &both)?, cast(item, &both)?])
}

/// Calls a function that compares items by their bits, with equal floats made the same.
fn comparing(function: Arc<ScalarUDF>, arguments: Vec<Expression>) -> Result<Expression> {
    let one = |own: Expression| if own.data_type().is_null() { Ok(own) } else { Ok(comparable(vec![own])?.remove(0)) };
    call_datafusion(&function, arguments.into_iter().map(one).collect::<Result<_>>()?)
}

fn array(items: Vec<Expression>) -> Result<Expression> {
    let items = if items.is_empty() { items } else { unified(items)? };
    let item =
        Arc::new(Field::new_list_field(items.first().map_or(DataType::Null, |own| own.data_type().clone()), true));
    let list = Expression::call(items, List(item.clone()), move |values, rows| {
        let columns = values.iter().map(|own| own.to_array(rows)).collect::<Result<Vec<_>>>()?;
        let places: Vec<_> = (0..rows).flat_map(|row| (0..columns.len()).map(move |at| (at, row))).collect();
        let items = match &Vec::from_iter(columns.iter().map(AsRef::as_ref))[..] {
            [] => new_empty_array(item.data_type()),
            columns => interleave(columns, &places)?,
        };
        Ok(Arc::new(ListArray::try_new(
            item.clone(),
            OffsetBuffer::from_lengths(vec![columns.len(); rows]),
            items,
            None,
        )?))
    });
    Ok(list.infallible())
}

/// It takes keys and values in turn as in Spark, or a list of each as in DuckDB.
fn map(arguments: Vec<Expression>) -> Result<Expression> {
    if arguments.len() == 2 && arguments.iter().all(|own| matches!(own.data_type(), List(_))) {
        return call_datafusion(&of_datafusion::map::map_udf(), arguments);
    }
    let (mut keys, mut values) = (Vec::new(), Vec::new());
    for (at, argument) in arguments.into_iter().enumerate() {
        if at % 2 == 0 { &mut keys } else { &mut values }.push(argument);
    }
    if keys.len() != values.len() {
        plan_err!("its last key has no value")
    } else {
        map(vec![array(keys)?, array(values)?])
    }
}

/// Where each row's items or entries begin and end.
fn ends_of(values: &ArrayRef) -> &[i32] {
    values.as_list_opt::<i32>().map_or_else(|| values.as_map().value_offsets(), ListArray::value_offsets)
}

fn size(arguments: Vec<Expression>) -> Result<Expression> {
    let [value] = exactly(arguments)?;
    if !matches!(value.data_type(), List(_) | Map(..)) {
        return plan_err!("it takes a list or a map");
    }
    let kernel = |values: &[ArrayRef]| {
        let sizes = ends_of(&values[0]).windows(2).map(|ends| i64::from(ends[1] - ends[0]));
        Ok(Arc::new(Int64Array::new(sizes.collect(), values[0].nulls().cloned())) as ArrayRef)
    };
    Ok(Expression::of_arrays(vec![value], Int64, kernel).infallible())
}

/// A map's value for a key, or a list's item from 1 for the first or from -1 for the last. It is null if there is none.
fn element_at(arguments: Vec<Expression>) -> Result<Expression> {
    let [container, key] = exactly(arguments)?;
    let (key, result) = match container.data_type() {
        Map(entry, _) if let Struct(fields) = entry.data_type() => {
            let both = compared([fields[0].data_type(), key.data_type()])?;
            (cast(key, &both)?, fields[1].data_type().clone())
        }
        _ => (typed(vec![key], 1, &[Int64])?.remove(0), item_type(&container)?),
    };
    let found = Expression::of_arrays(vec![container, key], result.clone(), |values| {
        let (ends, keys) = (ends_of(&values[0]), &values[1]);
        let rows = (0..keys.len()).map(|row| {
            (values[0].is_valid(row) && keys.is_valid(row)).then(|| (row, ends[row] as u64..ends[row + 1] as u64))
        });
        let Some(maps) = values[0].as_map_opt() else {
            let place =
                |(row, mut items): (usize, std::ops::Range<u64>)| match keys.as_primitive::<Int64Type>().value(row) {
                    before @ ..0 => items.nth_back(before.unsigned_abs() as usize - 1),
                    position => items.nth((position as usize).checked_sub(1)?),
                };
            return Ok(take(
                values[0].as_list::<i32>().values(),
                &rows.map(|own| place(own?)).collect::<UInt64Array>(),
                None,
            )?);
        };
        let (first, last) = (ends[0] as usize, ends[keys.len()] as usize);
        let owners = (0..keys.len()).flat_map(|row| (ends[row]..ends[row + 1]).map(move |_| row as u64));
        let wanted = sort_key(&take(keys, &UInt64Array::from_iter_values(owners), None)?)?;
        let is_wanted = equal(
            &sort_key(&convert(&maps.keys().slice(first, last - first), keys.data_type())?)?.into(),
            &wanted.into(),
        )?;
        let places = rows.map(|own| own?.1.find(|at| is_wanted.value(*at as usize - first)));
        Ok(take(maps.values(), &places.collect::<UInt64Array>(), None)?)
    });
    cast(found, &standard(&result))
}

/// An empty separator gives the characters.
fn split(arguments: Vec<Expression>) -> Result<Expression> {
    let kernel = |values: &[ArrayRef]| {
        let mut lists = ListBuilder::new(StringBuilder::new());
        for pair in values[0].as_string::<i32>().iter().zip(values[1].as_string::<i32>()) {
            match pair {
                (Some(text), Some("")) if !text.is_empty() => lists.append_value(text.matches(|_| true).map(Some)),
                (Some(text), Some("") | None) => lists.append_value([Some(text)]),
                (Some(text), Some(separator)) => lists.append_value(text.split(separator).map(Some)),
                (None, _) => lists.append_null(),
            }
        }
        Ok(Arc::new(lists.finish()) as ArrayRef)
    };
    Ok(Expression::of_arrays(typed(arguments, 2, &[Utf8, Utf8])?, DataType::new_list(Utf8, true), kernel).infallible())
}
