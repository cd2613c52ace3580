//! Serde for what users store: the text form in formats that people read, and otherwise the bytes.

use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{Address, DatagramAddress, WindowKey};

macro_rules! stored {
    ($($name:ty),*) => {$(
        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                match serializer.is_human_readable() {
                    true => serializer.collect_str(self),
                    false => self.to_bytes().serialize(serializer),
                }
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let read = match deserializer.is_human_readable() {
                    true => String::deserialize(deserializer)?.parse(),
                    false => Self::from_bytes(&Vec::deserialize(deserializer)?),
                };
                read.map_err(D::Error::custom)
            }
        }
    )*};
}

stored!(Address, DatagramAddress, WindowKey);

#[cfg(test)]
mod tests {
    use serde::de::IntoDeserializer;
    use serde::de::value::{Error, StrDeserializer};

    use super::*;

    #[test]
    fn a_key_is_its_bytes_or_its_text() {
        let key = WindowKey { secret: 7, context: 3 };
        let bytes = postcard::to_allocvec(&key).unwrap();
        assert_eq!((&bytes[1..], postcard::from_bytes(&bytes)), (&key.to_bytes()[..], Ok(key)));
        let read = |text: &str| {
            let text: StrDeserializer<Error> = text.into_deserializer();
            WindowKey::deserialize(text)
        };
        assert_eq!(read(&key.to_string()), Ok(key));
        assert!(read("weft:00").unwrap_err().to_string().contains("window key"));
    }
}
