//! Which API keys are accepted while reloads succeed, fail or overlap. A failure never restores a revoked key.

use numaserve_router::Key;

/// In both lists, `None` is a server that anyone may use.
pub struct Keyring {
    served: Option<Vec<Key>>,
    /// What a failed reload goes back to.
    settled: Option<Vec<Key>>,
    /// From the newest reading of the file, which may be newer than the running reload's.
    file_has_keys: bool,
}

impl Keyring {
    pub fn new(keys: &[Key]) -> Self {
        let served = (!keys.is_empty()).then(|| keys.to_vec());
        Self { file_has_keys: served.is_some(), settled: served.clone(), served }
    }

    pub fn served(&self) -> Option<&[Key]> {
        self.served.as_deref()
    }

    /// Gives the names of the keys that it revokes.
    pub fn keep_only(&mut self, secrets: &[String]) -> Vec<String> {
        self.file_has_keys = !secrets.is_empty();
        let is_gone = |key: &mut Key| !secrets.contains(&key.secret);
        self.settled.iter_mut().for_each(|keys| keys.retain_mut(|key| !is_gone(key)));
        self.served.iter_mut().flat_map(|keys| keys.extract_if(.., is_gone)).map(|key| key.name).collect()
    }

    /// A reload begins. If it has no keys, the server opens only once it has succeeded.
    pub fn offer(&mut self, keys: &[Key]) {
        if !keys.is_empty() {
            self.served = Some(keys.to_vec());
            // A server that had no keys must not become open again if this reload fails.
            self.settled.get_or_insert_with(|| keys.to_vec());
        }
    }

    pub fn settle(&mut self, offered: &[Key]) {
        self.served.take_if(|_| offered.is_empty() && !self.file_has_keys);
        self.settled.clone_from(&self.served);
    }

    pub fn go_back(&mut self) {
        self.served.clone_from(&self.settled);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys(names: &str) -> Vec<Key> {
        names.chars().map(|name| Key::new(name.into(), name.into())).collect()
    }

    #[test]
    fn no_order_of_events_brings_a_key_back_or_opens_the_server_unasked() {
        for (steps, expected) in [
            ("read:bc offer:bc", Some("bc")),
            ("read:bc offer:bc fail", Some("b")),
            ("read:b offer:b fail read:ab offer:ab fail", Some("b")),
            ("read: offer:", Some("")),
            ("read: offer: fail", Some("")),
            ("read: offer: succeed:", None),
            ("read:abc offer:abc read:c succeed:abc", Some("c")),
            ("read:abc offer:abc read:bc fail", Some("b")),
            ("read:a offer:a read: succeed:a", Some("")),
            ("read: offer: succeed: read:c offer:c fail", Some("c")),
            ("read: offer: succeed: read:c offer:c read: fail", Some("")),
            ("read: offer: read:c succeed:", Some("")),
        ] {
            let mut keyring = Keyring::new(&keys("ab"));
            for step in steps.split(' ') {
                match step.split_once(':') {
                    Some(("read", names)) => {
                        drop(keyring.keep_only(&Vec::from_iter(names.chars().map(String::from))))
                    }
                    Some(("offer", names)) => keyring.offer(&keys(names)),
                    Some((_, names)) => keyring.settle(&keys(names)),
                    None => keyring.go_back(),
                }
            }
            assert!(keyring.served() == expected.map(keys).as_deref(), "{steps}");
        }
    }
}
