//! A claim about the bytes to come, which is settled as they do.

/// The texts that a lookahead looks for.
pub(super) type Texts = Vec<Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Claim {
    NoneFollows,
    OneFollows,
    OneFollowsOrEnd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Lookahead {
    claim: Claim,
    /// Which list of texts.
    list: usize,
    /// The bytes so far are the first `matched` of that list's text number `like`.
    like: usize,
    matched: usize,
}

impl Lookahead {
    pub(super) fn new(claim: Claim, list: usize) -> Self {
        Self { claim, list, like: 0, matched: 0 }
    }

    /// False if the next byte, or the end, proves it wrong. If it is still open then, it goes into `open`.
    pub(super) fn survives(self, next: Option<u8>, lists: &[Texts], open: &mut Vec<Self>) -> bool {
        let (texts, matched) = (&lists[self.list], self.matched);
        let Some(next) = next else {
            return self.claim == Claim::NoneFollows || self.claim == Claim::OneFollowsOrEnd && matched == 0;
        };
        let goes_on = |text: &Vec<u8>| {
            text.get(matched) == Some(&next) && text[..matched] == texts[self.like][..matched]
        };
        let Some(like) = texts.iter().position(goes_on) else { return self.claim == Claim::NoneFollows };
        if texts[like..].iter().any(|text| text.len() == matched + 1 && goes_on(text)) {
            return self.claim != Claim::NoneFollows;
        }
        let advanced = Self { like, matched: matched + 1, ..self };
        if !open.contains(&advanced) {
            open.push(advanced);
        }
        true
    }
}
