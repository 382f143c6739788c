//! A rendered template is one flat string, so a control token typed in a message is hidden from it: swapped for
//! a mark that no client can guess, and put back as plain text afterwards.

use aho_corasick::AhoCorasick;

pub(super) struct Masks {
    mark: String,
    hidden: Vec<String>,
}

impl Masks {
    pub(super) fn new() -> Self {
        Self { mark: format!("\u{e000}{:032x}", fastrand::u128(..)), hidden: Vec::new() }
    }

    /// Text that no message begins with.
    pub(super) fn probe(&self) -> String {
        self.mark.replace('\u{e000}', "\u{e001}")
    }

    pub(super) fn hide(&mut self, spellings: &AhoCorasick, text: &str) -> String {
        let (mut masked, mark) = (String::new(), &self.mark);
        spellings.replace_all_with(text, &mut masked, |_, spelling, masked| {
            masked.push_str(&format!("{mark}{}{mark}", self.hidden.len()));
            self.hidden.push(spelling.to_owned());
            true
        });
        masked
    }

    /// `None` if nothing is hidden in it.
    pub(super) fn reveal(&self, text: &str) -> Option<String> {
        let original = |(place, part): (usize, _)| match str::parse(part)
            .ok()
            .and_then(|index: usize| self.hidden.get(index))
        {
            Some(spelling) if place % 2 == 1 => spelling.as_str(),
            _ => part,
        };
        text.contains(&self.mark).then(|| text.split(&self.mark).enumerate().map(original).collect())
    }
}
