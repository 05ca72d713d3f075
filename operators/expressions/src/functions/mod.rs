//! The scalar functions, and the operators that are planned as functions.
//!
//! A function is one rule that builds an expression from its arguments. The planner gets a call's type from the same
//! rule that later builds the call, so there is no separate signature to keep in step.

mod conditional;
mod date_patterns;
mod date_shorthands;
mod dates;
mod hashes;
mod json;
pub(crate) mod matching;
mod math;
mod nested;
pub(crate) mod operators;
mod statistics;
mod text;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, Datum};
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::ArrowError;
use datafusion_common::config::ConfigOptions;
use datafusion_common::{Result, ScalarValue, internal_err, plan_datafusion_err, plan_err};
use datafusion_expr::type_coercion::functions::fields_with_udf;
use datafusion_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, TypeSignature,
    Volatility,
};
use differential_deltalake_core::row::schema::position;
use differential_deltalake_core::row::variant::is_variant;

use crate::bind::standardized;
use crate::casts::ONLY_COPIED;
use crate::casts::{cast, convert};
use crate::expression::Expression;

pub use conditional::{SEVERAL_ROWS, SUBQUERY, TUPLE};
pub use nested::{EXPLODE, EXPLODE_OUTER, EXPLODE_POSITION};
pub use statistics::{COMOMENT, PERCENTILE, PERCENTILE_DISC, PRODUCT_ERROR};
pub use text::TWO_TEXTS;

/// Functions whose result would change from one run to the next.
pub const VOLATILE: [&str; 8] =
    ["current_date", "current_time", "current_timestamp", "now", "rand", "random", "today", "uuid"];

/// DataFusion's functions that are offered as they are.
const DATAFUSION_FUNCTIONS: &str = "ascii bit_length btrim char_length character_length chr concat concat_ws \
    contains decode encode ends_with factorial find_in_set gcd get_field instr lcm left length levenshtein lower ltrim \
    make_time named_struct octet_length position repeat replace reverse right row rtrim split_part starts_with \
    strpos struct substr_index substring_index to_time translate trim upper";

/// Other names of Spark's or DuckDB's, and the function that they stand for.
const ALIASES: [(&str, &str); 21] = [
    ("array_has list_contains", "array_contains"),
    ("array_join", "array_to_string"),
    ("array_length array_size cardinality", "size"),
    ("ceiling", "ceil"),
    ("dateadd", "date_add"),
    ("date_diff", "datediff"),
    ("dayofmonth", "day"),
    ("iff", "if"),
    ("lcase", "lower"),
    ("len", "length"),
    ("list_sort", "array_sort"),
    ("list_value make_array", "array"),
    ("regexp_matches", "regexp_like"),
    ("sha", "sha1"),
    ("sign", "signum"),
    ("strftime", "to_char"),
    ("string_to_array", "string_split"),
    ("strptime", "to_timestamp"),
    ("ucase", "upper"),
    ("unix_timestamp", "to_unixtime"),
    ("week", "weekofyear"),
];

/// The most fields in a result's type. Each `struct(a, a)` of the one before would double them.
const MAX_FIELDS: usize = 10_000;

pub type Rule = fn(Vec<Expression>) -> Result<Expression>;

/// An Arrow kernel of two arguments.
pub type Binary<T> = fn(&dyn Datum, &dyn Datum) -> Result<T, ArrowError>;

#[derive(Clone, Debug)]
enum FunctionDefinition {
    Own(Rule),
    DataFusion(Arc<ScalarUDF>),
}

#[derive(Clone, Debug)]
pub struct ScalarFunction {
    name: &'static str,
    definition: FunctionDefinition,
}

/// The functions that a query may call, under each of their names.
pub static FUNCTIONS: LazyLock<BTreeMap<&str, ScalarFunction>> = LazyLock::new(|| {
    let own = [
        conditional::RULES,
        date_shorthands::RULES,
        dates::RULES,
        hashes::RULES,
        json::RULES,
        matching::RULES,
        math::RULES,
        nested::RULES,
        text::RULES,
    ]
    .concat();
    let own = own.into_iter().map(|(name, rule)| (name, FunctionDefinition::Own(rule)));
    let all = datafusion_functions::all_default_functions();
    let of_datafusion = DATAFUSION_FUNCTIONS.split_whitespace().filter_map(|name| {
        let function = all.iter().find(|own| own.name() == name || own.aliases().iter().any(|alias| alias == name))?;
        Some((name, FunctionDefinition::DataFusion(function.clone())))
    });
    let mut all: BTreeMap<_, _> = own.chain(of_datafusion).collect();
    for (names, other) in ALIASES {
        let definition = all[other].clone();
        all.extend(names.split(' ').map(|name| (name, definition.clone())));
    }
    all.into_iter().map(|(name, definition)| (name, ScalarFunction { name, definition })).collect()
});

/// Looks up a function, including those that stand for syntax, such as `+` and `case`.
pub fn find(name: &str) -> Option<ScalarFunction> {
    FUNCTIONS.get(name).cloned().or_else(|| {
        let mut syntax = [
            operators::RULES,
            conditional::SYNTAX,
            dates::SYNTAX,
            json::SYNTAX,
            nested::SYNTAX,
            statistics::SYNTAX,
            text::SYNTAX,
        ]
        .into_iter()
        .flatten();
        syntax
            .find(|(own, _)| *own == name)
            .map(|&(name, rule)| ScalarFunction { name, definition: FunctionDefinition::Own(rule) })
    })
}

/// Applies the function of this name, for a rule that is built from others.
fn call<const N: usize>(name: &str, arguments: [Expression; N]) -> Result<Expression> {
    find(name).ok_or_else(|| plan_datafusion_err!("{name} is not supported"))?.apply_rule(arguments.into())
}

impl ScalarFunction {
    fn apply_rule(&self, arguments: Vec<Expression>) -> Result<Expression> {
        let is_list = |at: usize| arguments.get(at).is_some_and(|own| matches!(own.data_type(), DataType::List(_)));
        match &self.definition {
            _ if ["len", "length"].contains(&self.name) && is_list(0) => call("size", exactly::<1>(arguments)?),
            _ if self.name == "contains" && is_list(0) => call("array_contains", exactly::<2>(arguments)?),
            _ if self.name == "concat_ws" && is_list(1) => {
                let [separator, list] = exactly(arguments)?;
                call("coalesce", [call("array_to_string", [list, separator])?, Expression::literal("")])
            }
            FunctionDefinition::Own(rule) => rule(arguments),
            FunctionDefinition::DataFusion(function) if self.name == "get_field" => {
                call_datafusion(function, field_path(arguments)?)
            }
            FunctionDefinition::DataFusion(function) => call_datafusion(function, arguments),
        }
    }

    pub fn apply(&self, arguments: Vec<Expression>) -> Result<Expression> {
        let types: Vec<_> = arguments.iter().map(|argument| argument.data_type().clone()).collect();
        let call = self.apply_rule(arguments).map_err(|cause| {
            let types: Vec<_> = types.iter().take(4).map(ToString::to_string).collect();
            plan_datafusion_err!("`{}` of ({}): {}", self.name, types.join(", "), cause.find_root().message())
        })?;
        if count_fields(call.data_type()) > MAX_FIELDS {
            return plan_err!("a struct has more than {MAX_FIELDS} fields");
        }
        Ok(call)
    }
}

/// `arguments` are a struct and the names along a path in it. Spells those as the struct does.
fn field_path(mut arguments: Vec<Expression>) -> Result<Vec<Expression>> {
    let mut data_type = arguments.first().map(|root| root.data_type().clone());
    for name in arguments.iter_mut().skip(1) {
        let Some(ref outer @ DataType::Struct(ref fields)) = data_type.take() else { break };
        if is_variant(outer) {
            return plan_err!("{ONLY_COPIED}");
        } else if let Some(at) =
            name.as_text().and_then(|own| fields.find(own).map(|(at, _)| at).or_else(|| position(fields, own)))
        {
            (*name, data_type) =
                (Expression::literal(fields[at].name().as_str()), Some(fields[at].data_type().clone()));
        }
    }
    Ok(arguments)
}

fn count_fields(data_type: &DataType) -> usize {
    let DataType::Struct(fields) = data_type else { return 0 };
    fields.iter().map(|field| 1 + count_fields(field.data_type())).sum()
}

impl PartialEq for ScalarFunction {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for ScalarFunction {}

impl Hash for ScalarFunction {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// The planner's view of a function: a name and a result type, but no evaluation.
impl ScalarUDFImpl for ScalarFunction {
    fn name(&self) -> &str {
        self.name
    }

    fn schema_name(&self, arguments: &[Expr]) -> Result<String> {
        let mut name = String::new();
        write_call(&mut name, self.name, arguments).map(|()| name).map_err(Into::into)
    }

    fn signature(&self) -> &Signature {
        static ANY: LazyLock<Signature> = LazyLock::new(|| {
            Signature::one_of(vec![TypeSignature::Nullary, TypeSignature::VariadicAny], Volatility::Immutable)
        });
        &ANY
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        internal_err!("the type of {} depends on its literals", self.name)
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        let placeholders = call.arg_fields.iter().zip(call.scalar_arguments).map(|(field, literal)| {
            standardized(match literal {
                Some(literal) => Expression::literal((*literal).clone()),
                None => Expression::column(0, field.data_type().clone()),
            })
        });
        Ok(Field::new(self.name, self.apply(placeholders.collect::<Result<_>>()?)?.data_type().clone(), true).into())
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        internal_err!("the planner does not evaluate {}", self.name)
    }
}

/// Writes the column name of a call. The planner names a call again for each call around it, so this writes nested
/// calls into one buffer. Unlike DataFusion it shows casts, so that calls which differ only in a cast differ in name.
fn write_call(text: &mut String, name: &str, arguments: &[Expr]) -> std::fmt::Result {
    if let ("value", [cast @ (Expr::Cast(_) | Expr::TryCast(_))]) = (name, arguments) {
        return write_argument(text, cast);
    }
    let is_operator = !name.starts_with(char::is_alphabetic);
    text.extend([if is_operator { "" } else { name }, "("]);
    for (nth, argument) in arguments.iter().enumerate() {
        match nth {
            0 => {}
            _ if is_operator => text.extend([" ", name, " "]),
            _ => text.push_str(", "),
        }
        write_argument(text, argument)?;
    }
    text.write_char(')')
}

fn write_argument(text: &mut String, argument: &Expr) -> std::fmt::Result {
    let (keyword, value, target) = match argument {
        Expr::ScalarFunction(call) if call.func.inner().is::<ScalarFunction>() => {
            return write_call(text, call.name(), &call.args);
        }
        Expr::Literal(ScalarValue::Int64(Some(number)), _) => return write!(text, "{number}"),
        Expr::Cast(cast) => ("CAST(", &cast.expr, &cast.field),
        Expr::TryCast(cast) => ("TRY_CAST(", &cast.expr, &cast.field),
        other => return write!(text, "{}", other.schema_name()),
    };
    text.push_str(keyword);
    write_argument(text, value)?;
    write!(text, " AS {})", target.data_type())
}

/// Calls one of DataFusion's functions, with our casts of its arguments.
fn call_datafusion(function: &Arc<ScalarUDF>, arguments: Vec<Expression>) -> Result<Expression> {
    let field = |argument: &Expression| Arc::new(Field::new("", argument.data_type().clone(), true));
    let mut own: Vec<_> = arguments.iter().map(field).collect();
    let arg_fields = fields_with_udf(&own, &**function).or_else(|refusal| {
        // As in Spark, a function of text also takes a number.
        let Some(first) = own.first_mut().filter(|first| first.data_type().is_numeric()) else { return Err(refusal) };
        *first = Arc::new(Field::new("", DataType::Utf8, true));
        fields_with_udf(&own, &**function)
    })?;
    let arguments =
        arguments.into_iter().zip(&arg_fields).map(|(argument, field)| implied(argument, field.data_type()));
    let arguments = arguments.collect::<Result<Vec<_>>>()?;
    let literals: Vec<_> = arguments.iter().map(Expression::as_literal).collect();
    let return_field =
        function.return_field_from_args(ReturnFieldArgs { arg_fields: &arg_fields, scalar_arguments: &literals })?;
    let (function, result, options) =
        (function.clone(), return_field.data_type().clone(), Arc::new(ConfigOptions::default()));
    standardized(Expression::call(arguments, result, move |values, number_rows| {
        let call = ScalarFunctionArgs {
            args: values.into(),
            arg_fields: arg_fields.clone(),
            number_rows,
            return_field: return_field.clone(),
            config_options: options.clone(),
        };
        let result = function.invoke_with_args(call)?.into_array(number_rows)?;
        if result.data_type() == return_field.data_type() {
            Ok(result)
        } else {
            convert(&result, return_field.data_type())
        }
    }))
}

/// The arguments, if there are `N`.
pub(crate) fn exactly<const N: usize>(arguments: Vec<Expression>) -> Result<[Expression; N]> {
    arguments.try_into().map_err(|_| plan_datafusion_err!("the number of arguments is wrong"))
}

/// Casts the arguments to the types of the parameters, of which the first `required` must be given.
pub fn typed(arguments: Vec<Expression>, required: usize, parameters: &[DataType]) -> Result<Vec<Expression>> {
    if !(required..=parameters.len()).contains(&arguments.len()) {
        return plan_err!("the number of arguments is wrong");
    }
    arguments.into_iter().zip(parameters).map(|(argument, to)| implied(argument, to)).collect()
}

/// A cast that the query did not write.
fn implied(argument: Expression, to: &DataType) -> Result<Expression> {
    let from = argument.data_type();
    let is_alike = (from.is_numeric() && to.is_numeric())
        || (from.is_temporal() && to.is_temporal())
        || (from.is_nested() && to.is_nested());
    if is_alike || from == to || from.is_null() || from.is_string() || (to.is_string() && !from.is_nested()) {
        cast(argument, to)
    } else {
        plan_err!("{from} is given where {to} is needed")
    }
}

/// Runs an Arrow kernel, and passes a literal as a scalar, which is faster.
pub fn apply_kernel<T>(left: &ColumnarValue, right: &ColumnarValue, kernel: Binary<T>) -> Result<T> {
    let datum = |value: &ColumnarValue| -> Result<Box<dyn Datum>> {
        Ok(match value {
            ColumnarValue::Array(values) => Box::new(ArrayRef::clone(values)),
            ColumnarValue::Scalar(value) => Box::new(value.to_scalar()?),
        })
    };
    Ok(kernel(&*datum(left)?, &*datum(right)?)?)
}

/// Builds a column by calling `value` for each row. A row is null if any of the `arguments` is null there.
pub(crate) fn each_row<T, A: FromIterator<Option<T>>>(
    arguments: &[ArrayRef],
    mut value: impl FnMut(usize) -> Result<T>,
) -> Result<A> {
    let is_whole = |row: usize| arguments.iter().all(|argument| argument.is_valid(row));
    (0..arguments[0].len()).map(|row| is_whole(row).then(|| value(row)).transpose()).collect()
}
