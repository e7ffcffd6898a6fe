//! Finds the line of a key such as `listeners[1].upstream`.
//!
//! The YAML library tells positions only in errors, so this walks to the key and fails there.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, Visitor};

const FOUND: &str = "\0found";

/// The key's line or, if it is not written, that of its nearest parent.
pub(super) fn line(text: &str, key: &str) -> Option<usize> {
    let steps: Vec<&str> = key.split(['.', '[', ']']).filter(|step| !step.is_empty()).collect();
    (1..=steps.len()).rev().find_map(|depth| {
        // A broken stream yields errors for ever.
        serde_yaml::Deserializer::from_str(text).take(16).find_map(|document| {
            let error = NodeFinder(&steps[..depth]).deserialize(document).err()?;
            error.location().filter(|_| error.to_string().contains(FOUND)).map(|at| at.line())
        })
    })
}

/// A node, with the steps that are left to take from it.
struct NodeFinder<'a>(&'a [&'a str]);

impl<'de> DeserializeSeed<'de> for NodeFinder<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for NodeFinder<'_> {
    type Value = ();

    /// Shows in the error that any scalar causes.
    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.0.is_empty() { FOUND } else { "more" })
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        let (step, rest) = self.0.split_first().ok_or_else(|| de::Error::custom(FOUND))?;
        for _ in 0..step.parse::<usize>().map_err(de::Error::custom)? {
            items.next_element::<IgnoredAny>()?;
        }
        items.next_element_seed(NodeFinder(rest)).map(drop)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let (step, rest) = self.0.split_first().ok_or_else(|| de::Error::custom(FOUND))?;
        while let Some(matches) =
            entries.next_key_seed(KeyMatcher { step, last: rest.is_empty() })?
        {
            if matches {
                entries.next_value_seed(NodeFinder(rest))?;
            } else {
                entries.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}

struct KeyMatcher<'a> {
    step: &'a str,
    last: bool,
}

impl<'de> DeserializeSeed<'de> for KeyMatcher<'_> {
    type Value = bool;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<bool, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for KeyMatcher<'_> {
    type Value = bool;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<bool, E> {
        if key == self.step && self.last { Err(E::custom(FOUND)) } else { Ok(key == self.step) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn finds_keys_items_and_parents() {
        let text = "---\na: 1\nlist:\n  - x: 1\n  - x: 2\n    y:\n      - p\n      - q\n";
        for (key, expected) in [
            ("a", Some(2)),
            ("list", Some(3)),
            ("list[1].y", Some(6)),
            ("list[1].y[1]", Some(8)),
            ("list[1].absent", Some(5)),
            ("absent", None),
        ] {
            assert_eq!(super::line(text, key), expected, "{key}");
        }
    }
}
