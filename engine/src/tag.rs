//! Tags, and the filters by which receives choose messages.

use crate::{Error, Peer, Result};

/// The 64 bits by which a receive chooses a tagged message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Tag(pub u64);

/// Which messages a receive takes. Tagged and untagged messages never match each other's receives.
///
/// A bare [`Tag`] converts to the filter for exactly that tag, from any source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Filter {
    pub(crate) tag: Option<Tag>,
    pub(crate) ignore: u64,
    pub(crate) source: Option<Peer>,
}

impl Filter {
    /// Untagged messages, from any source.
    #[inline]
    pub const fn untagged() -> Self {
        Self { tag: None, ignore: 0, source: None }
    }

    /// Messages with this tag, from any source.
    #[inline]
    pub const fn tagged(tag: Tag) -> Self {
        Self { tag: Some(tag), ignore: 0, source: None }
    }

    /// Tagged messages, whatever their tag, from any source.
    #[inline]
    pub const fn any_tag() -> Self {
        Self::tagged(Tag(0)).ignoring(u64::MAX)
    }

    /// Leaves the bits that are set in `mask` out of the comparison of tags.
    #[inline]
    #[must_use]
    pub const fn ignoring(self, mask: u64) -> Self {
        Self { ignore: mask, ..self }
    }

    /// Takes messages from this peer only, whichever of its contexts sent them.
    #[inline]
    #[must_use]
    pub const fn source(self, peer: Peer) -> Self {
        Self { source: Some(peer), ..self }
    }
}

impl From<Tag> for Filter {
    #[inline]
    fn from(tag: Tag) -> Self {
        Self::tagged(tag)
    }
}

/// Divides a tag into named fields. The first field takes the highest of the bits in use.
///
/// ```
/// use weftline::{Filter, Tag, TagFormat};
///
/// let format = TagFormat::new(&[("service", 8), ("call", 24)])?;
/// let tag = format.tag(&[("service", 3), ("call", 9)])?;
/// assert_eq!(tag, Tag(0x0300_0009));
/// assert_eq!(format.field(tag, "call")?, 9);
///
/// let any_call = format.filter(&[("service", 3)])?;
/// assert_eq!(any_call, Filter::tagged(Tag(0x0300_0000)).ignoring(0x00ff_ffff));
/// # Ok::<(), weftline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TagFormat {
    /// Each field's name, and its bits in place.
    fields: Vec<(String, u64)>,
}

impl TagFormat {
    /// A format from each field's name and width in bits.
    pub fn new(fields: &[(&str, u32)]) -> Result<Self> {
        let total: u64 = fields.iter().map(|&(_, width)| u64::from(width)).sum();
        if total > 64 {
            return Err(Error::invalid(format!("the fields take {total} bits, but a tag has 64")));
        }
        let (mut format, mut shift) = (Self { fields: Vec::new() }, total as u32);
        for &(name, width) in fields {
            if width == 0 || format.fields.iter().any(|(other, _)| other == name) {
                let text =
                    format!("the field {name:?} needs a name of its own and at least one bit");
                return Err(Error::invalid(text));
            }
            shift -= width;
            format.fields.push((name.to_owned(), u64::MAX >> (64 - width) << shift));
        }
        Ok(format)
    }

    /// The tag with these values. Every field needs one.
    pub fn tag(&self, values: &[(&str, u64)]) -> Result<Tag> {
        let (tag, missing) = self.pack(values)?;
        match self.fields.iter().find(|(_, mask)| mask & missing != 0) {
            Some((name, _)) => Err(Error::invalid(format!("the field {name:?} needs a value"))),
            None => Ok(tag),
        }
    }

    /// The filter for tags with these values, and any in the other fields.
    pub fn filter(&self, values: &[(&str, u64)]) -> Result<Filter> {
        self.pack(values).map(|(tag, missing)| Filter::tagged(tag).ignoring(missing))
    }

    /// One field of a tag.
    pub fn field(&self, tag: Tag, name: &str) -> Result<u64> {
        self.mask(name).map(|mask| (tag.0 & mask) >> mask.trailing_zeros())
    }

    /// The tag, and the bits of the fields that were given no value.
    fn pack(&self, values: &[(&str, u64)]) -> Result<(Tag, u64)> {
        let (mut tag, mut missing) = (0, self.fields.iter().fold(0, |all, (_, mask)| all | mask));
        for &(name, value) in values {
            let mask = self.mask(name)?;
            let most = mask >> mask.trailing_zeros();
            if value > most || mask & missing == 0 {
                let text =
                    format!("the field {name:?} takes one value, from 0 to {most}, not {value}");
                return Err(Error::invalid(text));
            }
            tag |= value << mask.trailing_zeros();
            missing &= !mask;
        }
        Ok((Tag(tag), missing))
    }

    fn mask(&self, name: &str) -> Result<u64> {
        self.fields.iter().find(|(other, _)| other == name).map(|&(_, mask)| mask).ok_or_else(
            || {
                let names: Vec<_> = self.fields.iter().map(|(name, _)| name).collect();
                Error::invalid(format!("there is no field {name:?}; choose from {names:?}"))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_field_can_take_the_whole_tag() {
        let format = TagFormat::new(&[("all", 64)]).unwrap();
        assert_eq!(format.tag(&[("all", u64::MAX)]).unwrap(), Tag(u64::MAX));
        assert_eq!(format.filter(&[]).unwrap(), Filter::any_tag());
    }

    #[test]
    fn bad_formats_and_values_are_named() {
        let text = |error: Error| error.to_string();
        assert!(text(TagFormat::new(&[("a", 60), ("b", 5)]).unwrap_err()).contains("65 bits"));
        assert!(text(TagFormat::new(&[("a", 1), ("a", 1)]).unwrap_err()).contains("\"a\""));
        let format = TagFormat::new(&[("a", 4), ("b", 4)]).unwrap();
        assert!(text(format.tag(&[("a", 16), ("b", 0)]).unwrap_err()).contains("0 to 15"));
        assert!(text(format.tag(&[("a", 1)]).unwrap_err()).contains("\"b\" needs a value"));
        assert!(text(format.filter(&[("c", 1)]).unwrap_err()).contains("[\"a\", \"b\"]"));
    }
}
