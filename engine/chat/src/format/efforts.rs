//! The levels of reasoning effort that a template takes, found by trying them.

use numaserve_llama::ChatTemplate;
use numaserve_protocol::{Effort, Message, Role};

use super::template::{Inputs, apply};
use crate::schema::Object;

/// What templates call them. Of two names for a level, the first that a template takes is used.
const NAMES: [(Effort, &str); 8] = [
    (Effort::None, "none"),
    (Effort::None, "no_think"),
    (Effort::Minimal, "minimal"),
    (Effort::Low, "low"),
    (Effort::Medium, "medium"),
    (Effort::High, "high"),
    (Effort::Xhigh, "xhigh"),
    (Effort::Xhigh, "max"),
];
const NO_LEVEL: &str = "probeeffort";

/// Empty if the template has no effort.
#[derive(Default)]
pub(super) struct Efforts(Vec<(Effort, &'static str)>);

impl Efforts {
    pub(super) fn of(template: &ChatTemplate) -> Self {
        if !template.source().contains("reasoning_effort") {
            return Self::default();
        }
        let render = |name: &str| {
            let variables = Object::from_iter([("reasoning_effort".into(), name.into())]);
            let question = [Message::new(Role::User, "q")];
            let inputs = Inputs { variables: &variables, ..Inputs::new(&question, &[]) };
            apply(template, inputs).ok().map(|applied| applied.prompt)
        };
        let (unchecked, high) = (render(NO_LEVEL), render("high"));
        let is_one_level = render("low") == high && render("medium") == high;
        let is_taken = |&(level, name): &(Effort, &str)| {
            // One that takes any word knows the usual three if it tells them apart, and those that it treats in
            // their own way.
            let is_usual =
                level == Effort::High || !is_one_level && [Effort::Low, Effort::Medium].contains(&level);
            render(name).is_some_and(|prompt| {
                is_usual || unchecked.as_ref().is_none_or(|other| prompt != other.replace(NO_LEVEL, name))
            })
        };
        Self(NAMES.into_iter().filter(is_taken).collect())
    }

    /// Of two that are as near, the higher. A wish for some reasoning never gets none, if there is any.
    pub(super) fn nearest(&self, wanted: Effort) -> Option<(Effort, &'static str)> {
        self.0.iter().copied().min_by_key(|&(level, _)| {
            (
                level == Effort::None && wanted != Effort::None,
                (level as u8).abs_diff(wanted as u8),
                level < wanted,
            )
        })
    }
}
