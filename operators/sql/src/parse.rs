//! Parses a query's tokens into a syntax tree, in time that is linear in their number.

use std::any::TypeId;
use std::cell::Cell;

use differential_deltalake_core::error::{Result, bail};
use sqlparser::ast::{Expr, Query};
use sqlparser::dialect::{Dialect, GenericDialect, Precedence};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Location, Token, TokenWithSpan};

use crate::statement::{describe_location, is_keyword, syntax_error};
use differential_deltalake_expressions::types::MAX_PRECISION;

/// The parser's recursion limit. It is above the audit's limit on expressions, whose message is more helpful.
const RECURSION_LIMIT: usize = 1024;

/// The generic dialect, with a limit on the terms that are parsed. The parser tries `CAST(` and its like as syntax and
/// then again as a function, so each inside another can double its work.
#[derive(Debug)]
struct BudgetedDialect {
    terms_left: Cell<usize>,
}

macro_rules! as_generic {
    ($($feature:ident)*) => {
        $(fn $feature(&self) -> bool {
            GenericDialect.$feature()
        })*
    };
}

impl Dialect for BudgetedDialect {
    fn dialect(&self) -> TypeId {
        GenericDialect.dialect()
    }

    fn parse_prefix(&self, _: &mut Parser) -> Option<Result<Expr, ParserError>> {
        self.terms_left.set(self.terms_left.get().saturating_sub(1));
        (self.terms_left.get() == 0).then_some(Err(ParserError::RecursionLimitExceeded))
    }

    /// The generic dialect gives `||` the precedence of `*`. In Spark it has that of `+`, and in DuckDB a lower one.
    /// And it would read `a ->> 'b' = c` as `a ->> ('b' = c)`.
    fn get_next_precedence(&self, parser: &Parser) -> Option<Result<u8, ParserError>> {
        match parser.peek_token_ref().token {
            Token::StringConcat => Some(Ok(self.prec_value(Precedence::PlusMinus))),
            Token::Arrow | Token::LongArrow => Some(Ok(self.prec_value(Precedence::AtTz) + 1)),
            _ => None,
        }
    }

    fn supports_order_by_all(&self) -> bool {
        true
    }

    fn is_identifier_start(&self, letter: char) -> bool {
        GenericDialect.is_identifier_start(letter)
    }

    fn is_identifier_part(&self, letter: char) -> bool {
        GenericDialect.is_identifier_part(letter)
    }

    // Every feature in which the generic dialect departs from the trait's default.
    as_generic! {
        supports_unicode_string_literal supports_partition_by_after_order_by supports_array_join_syntax
        supports_group_by_expr supports_group_by_with_modifier supports_left_associative_joins_without_parens
        supports_connect_by supports_match_recognize supports_pipe_operator supports_start_transaction_modifier
        supports_window_function_null_treatment_arg supports_dictionary_syntax
        supports_window_clause_named_window_reference supports_parenthesized_set_variables
        supports_select_wildcard_except support_map_literal_syntax allow_extract_custom allow_extract_single_quotes
        supports_extract_comma_syntax supports_create_view_comment_syntax supports_parens_around_table_factor
        supports_values_as_table_factor supports_create_index_with_clause supports_explain_with_utility_options
        supports_limit_comma supports_update_order_by supports_from_first_select supports_projection_trailing_commas
        supports_asc_desc_in_column_definition supports_try_convert supports_bitwise_shift_operators
        supports_comment_on supports_load_extension supports_named_fn_args_with_assignment_operator
        supports_struct_literal supports_empty_projections supports_nested_comments supports_multiline_comment_hints
        supports_user_host_grantee supports_string_escape_constant supports_array_typedef_with_brackets
        supports_match_against supports_set_names supports_comma_separated_set_assignments
        supports_filter_during_aggregation supports_select_wildcard_exclude supports_data_type_signed_suffix
        supports_interval_options supports_quote_delimited_string supports_select_wildcard_replace
        supports_select_wildcard_ilike supports_select_wildcard_rename supports_optimize_table supports_install
        supports_detach supports_prewhere supports_with_fill supports_limit_by supports_interpolate supports_settings
        supports_select_format supports_comment_optimizer_hint supports_constraint_keyword_without_name
        supports_key_column_option supports_comma_separated_trim supports_cte_without_as
        supports_select_item_multi_column_alias supports_xml_expressions
    }
}

/// Whether a number has an exponent, or more digits than a decimal holds.
fn is_approximate(number: &str) -> bool {
    let digits = number.trim_start_matches(['0', '_']).bytes().filter(u8::is_ascii_digit).count();
    number.contains(['e', 'E']) || digits > MAX_PRECISION.into()
}

/// Writes approximate numbers as casts to DOUBLE, because the planner would make decimals of them.
fn with_doubles(tokens: Vec<TokenWithSpan>) -> Vec<TokenWithSpan> {
    let mut result = Vec::with_capacity(tokens.len());
    for token in tokens {
        match token.token {
            Token::Number(number, _) if is_approximate(&number) => {
                let (text, double) =
                    (Token::SingleQuotedString(number.replace('_', "")), Token::make_keyword("DOUBLE"));
                let cast = [Token::LParen, text, Token::DoubleColon, double, Token::RParen];
                result.extend(cast.map(|new| TokenWithSpan::new(new, token.span)));
            }
            _ => result.push(token),
        }
    }
    result
}

/// Rewrites IS [NOT] DISTINCT FROM with `<=>`, because the parser would take a following AND or OR into its operand.
fn with_null_safe_equals(tokens: Vec<TokenWithSpan>, dialect: &BudgetedDialect) -> Vec<TokenWithSpan> {
    use Keyword::{DISTINCT, FROM, IS, NOT};
    let mut parser = parser(dialect, tokens.clone());
    // `negations` counts the operands that end before each token and are to be negated.
    let (mut result, mut negations, mut at) = (Vec::new(), vec![0; tokens.len() + 1], 0);
    while let Some(token) = tokens.get(at) {
        let begins = |words: &&[Keyword]| {
            tokens.len() - at > words.len()
                && tokens[at..].iter().zip(*words).all(|(token, word)| is_keyword(token, *word))
        };
        let words = [&[IS, DISTINCT, FROM][..], &[IS, NOT, DISTINCT, FROM]].into_iter().find(begins);
        match words.and_then(|words| Some((words, operand_end(&mut parser, at + words.len())?))) {
            Some((words, end)) => {
                negations[end.min(tokens.len())] += usize::from(!words.contains(&NOT));
                result.push(TokenWithSpan::new(Token::Spaceship, token.span));
                at += words.len();
            }
            None => {
                result.push(token.clone());
                at += 1;
            }
        }
        for _ in 0..negations[at] {
            result.extend(["IS", "FALSE"].map(|word| TokenWithSpan::new(Token::make_keyword(word), token.span)));
        }
    }
    result
}

/// Where the right operand of a comparison ends.
fn operand_end(parser: &mut Parser, start: usize) -> Option<usize> {
    for _ in start..parser.index() {
        parser.prev_token();
    }
    for _ in parser.index()..start {
        parser.advance_token();
    }
    parser.parse_subexpr(GenericDialect.prec_value(Precedence::Eq)).ok().map(|_| parser.index())
}

fn parser(dialect: &BudgetedDialect, tokens: Vec<TokenWithSpan>) -> Parser<'_> {
    Parser::new(dialect).with_recursion_limit(RECURSION_LIMIT).with_tokens_with_locations(tokens)
}

/// An upper bound on the tokens that the parser reads. It backtracks, because it tries each parenthesis around a
/// subquery as the start of another subquery.
fn max_token_reads(tokens: &[TokenWithSpan]) -> usize {
    // For each open parenthesis: how often the enclosing subquery is read, and how many parentheses are open inside it.
    let (mut open, mut reads) = (Vec::<(usize, usize)>::new(), 0usize);
    for pair in tokens.windows(2) {
        let (times, others) = open.last().copied().unwrap_or((1, 0));
        let starts = [Keyword::SELECT, Keyword::WITH, Keyword::FROM, Keyword::VALUES];
        match pair[0].token {
            Token::LParen if starts.iter().any(|start| is_keyword(&pair[1], *start)) => {
                open.push((times.saturating_mul(others + 1), 0));
            }
            Token::LParen => open.push((times, others + 1)),
            Token::RParen => _ = open.pop(),
            _ => {}
        }
        reads = reads.saturating_add(times);
    }
    reads
}

/// Parses one query. `tokens` must hold no whitespace.
pub fn parse(tokens: Vec<TokenWithSpan>, at: Location) -> Result<Box<Query>> {
    let budget = 10_000 + 16 * tokens.len();
    if max_token_reads(&tokens) > budget {
        bail!(Options, "{}: subqueries are nested in too many parentheses; name some in WITH", describe_location(at));
    }
    let dialect = BudgetedDialect { terms_left: Cell::new(budget) };
    let tokens = with_null_safe_equals(with_doubles(tokens), &dialect);
    let mut parser = parser(&dialect, tokens);
    match parser.parse_query().and_then(|query| parser.expect_token(&Token::EOF).map(|_| query)) {
        _ if dialect.terms_left.get() == 0 => {
            bail!(
                Options,
                "{}: the SQL has a mistake inside deeply nested calls, or too many of them; correct it, or nest fewer",
                describe_location(at)
            )
        }
        Err(ParserError::RecursionLimitExceeded) => {
            bail!(
                Options,
                "{}: calls, parentheses or subqueries are nested too deep; name a part in WITH",
                describe_location(at)
            )
        }
        query => query.map_err(|cause| {
            syntax_error(&cause.to_string().replace("Expected: EOF", "Expected: the end of the statement"), at)
        }),
    }
}
