//! A serving workload: chat requests, and what their answers should be.

mod berkeley;
pub(crate) mod client;
mod score;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, from_value, json};

use crate::BenchError;
pub(crate) use score::{Call, Expected};

const MOST_FILE_BYTES: u64 = 256 << 20;
/// For a request that sets no limit, so that one endless answer cannot take the whole run.
const USUAL_MAX_TOKENS: u64 = 1024;
const BUILT_IN_MAX_TOKENS: u64 = 192;

type Object = Map<String, Value>;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct Case {
    pub category: String,
    pub request: Object,
    pub expected: Expected,
}

#[derive(Deserialize)]
struct Line {
    #[serde(default, rename = "id")]
    _id: Value,
    category: Option<String>,
    expected_calls: Option<Vec<Call>>,
    expected_text: Option<String>,
    #[serde(flatten)]
    request: Object,
}

impl Case {
    pub(crate) fn warm_up() -> Self {
        let message = json!({"role": "user", "content": "Count on: 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16"});
        let request =
            Object::from_iter([("messages".into(), json!([message])), ("max_tokens".into(), json!(8))]);
        Self { category: String::new(), request, expected: Expected::default() }
    }

    fn of(line: Object, usual_category: &str) -> Result<Self, String> {
        let line: Line = from_value(line.into()).map_err(|error| {
            format!(r#"{error}; `expected_calls` is a list of {{"name", "arguments"}}, and `expected_text` and `category` are strings"#)
        })?;
        let Line { category, expected_calls, expected_text, mut request, .. } = line;
        let is_misspelled =
            |name: &&String| name.to_lowercase().starts_with("expect") || name.to_lowercase() != **name;
        if let Some(name) = request.keys().find(is_misspelled) {
            return Err(format!(
                "unknown field `{name:.60}`; fields are in lower case, and ours are `expected_calls`, `expected_text` and `category`"
            ));
        }
        let is_message = |message: &Value| message["role"].is_string();
        if !request
            .get("messages")
            .and_then(Value::as_array)
            .is_some_and(|all| !all.is_empty() && all.iter().all(is_message))
        {
            return Err(
                r#"it needs `messages`, a list such as [{"role": "user", "content": "Hello"}]"#.into()
            );
        }
        if let Some(tools) = request.get("tools").and_then(Value::as_array) {
            expected_calls.iter().flatten().try_for_each(|call| call.check_against(tools))?;
        }
        request.entry("temperature").or_insert(json!(0));
        if !request.contains_key("max_completion_tokens") {
            request.entry("max_tokens").or_insert(json!(USUAL_MAX_TOKENS));
        }
        let expected = Expected { calls: expected_calls, text: expected_text, ..Expected::default() };
        Ok(Self { category: category.unwrap_or_else(|| usual_category.into()), request, expected })
    }
}

/// With no files, gives the built-in cases. In their order, any stretch has each category's share.
pub(crate) fn read_cases(files: &[PathBuf], limit: Option<usize>) -> Result<Vec<Case>, BenchError> {
    let mut cases = if files.is_empty() { built_in() } else { Vec::new() };
    for path in files {
        cases.extend(read_file(path)?);
    }
    Ok(interleaved(cases).into_iter().take(limit.unwrap_or(usize::MAX)).collect())
}

fn interleaved(mut cases: Vec<Case>) -> Vec<Case> {
    cases.sort_by(|a, b| a.category.cmp(&b.category));
    let categories = cases.chunk_by(|a, b| a.category == b.category);
    let places =
        Vec::from_iter(categories.flat_map(|all| (0..all.len()).map(|at| at as f64 / all.len() as f64)));
    let mut placed = Vec::from_iter(places.into_iter().zip(cases));
    placed.sort_by(|a, b| a.0.total_cmp(&b.0));
    placed.into_iter().map(|(_, case)| case).collect()
}

/// The built-in cases name their tools, whose schemas are in a separate file.
fn built_in() -> Vec<Case> {
    let tools: Object = serde_json::from_str(include_str!("built_in_tools.json")).expect("a test reads it");
    let case = |line: &str| {
        let mut line: Value = serde_json::from_str(line).ok()?;
        for tool in line["tools"].as_array_mut()? {
            let about = tools.get(tool.as_str()?)?;
            let function =
                json!({"name": tool, "description": about["description"], "parameters": about["parameters"]});
            *tool = json!({"type": "function", "function": function});
        }
        line["max_tokens"] = json!(BUILT_IN_MAX_TOKENS);
        Case::of(from_value(line).ok()?, "").ok()
    };
    include_str!("built_in.jsonl").lines().map(|line| case(line).expect("a test reads it")).collect()
}

fn read_file(path: &Path) -> Result<Vec<Case>, BenchError> {
    let lines = objects_in(path)?;
    let Some((_, first)) = lines.first() else {
        return Err(BenchError::Workload {
            path: path.into(),
            line: 1,
            problem: "it holds no request".into(),
        });
    };
    let answers = first.contains_key("question").then(|| berkeley::Answers::beside(path)).transpose()?;
    let case = |(line, object)| {
        let case = match &answers {
            Some(answers) => answers.case(object),
            None => Case::of(object, "all"),
        };
        case.map_err(|problem| BenchError::Workload { path: path.into(), line, problem })
    };
    lines.into_iter().map(case).collect()
}

/// Each with its line's number.
fn objects_in(path: &Path) -> Result<Vec<(usize, Object)>, BenchError> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MOST_FILE_BYTES + 1).read_to_end(&mut bytes));
    let refused = |line, problem: String| BenchError::Workload { path: path.into(), line, problem };
    if read.map_err(|error| BenchError::File("read", path.into(), error))? as u64 > MOST_FILE_BYTES {
        return Err(refused(1, format!("the file is over the limit of {} MiB", MOST_FILE_BYTES >> 20)));
    }
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    let text = text.replace("\r\n", "\n");
    let lines = (1..).zip(text.split(['\n', '\r']).map(|line| line.trim_start_matches('\u{feff}').trim()));
    let object = |(number, line): (usize, &str)| {
        if line.contains('\0') || is_damaged && line.contains(char::REPLACEMENT_CHARACTER) {
            return Err(refused(number, "it is not UTF-8; save the file as that".into()));
        }
        let object = serde_json::from_str(line).map_err(|error| {
            let cause = error.to_string();
            let cause = cause.split(" at line ").next().unwrap_or_default();
            refused(
                number,
                format!("{cause:.200} at column {}; each line must be one JSON object", error.column()),
            )
        });
        Ok((number, object?))
    };
    lines.filter(|(_, line)| !line.is_empty()).map(object).collect()
}

#[cfg(test)]
mod tests;
