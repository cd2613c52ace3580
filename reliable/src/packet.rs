//! The layout of a packet. `docs/wire-format.md` describes it.

pub(crate) const ACK_HEADER_LEN: usize = 17;
pub(crate) const DATA_HEADER_LEN: usize = ACK_HEADER_LEN + 8;

const ACK: u8 = 0;
const FRAMES: u8 = 1;
const BULK: u8 = 2;
const HOLES: u8 = 0x80;

/// What every packet says of the packets that its sender has received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Receipt {
    /// All before this sequence number are delivered.
    pub(crate) next: u32,
    /// The highest order that has arrived.
    pub(crate) echo: u32,
    /// It holds later packets that this one does not list.
    pub(crate) holes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Data {
    pub(crate) bulk: bool,
    pub(crate) sequence: u32,
    pub(crate) order: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    /// The receiver's random name for the link. A packet of an older link has another.
    pub(crate) cookie: u64,
    pub(crate) receipt: Receipt,
    /// Without it, what follows is a bit for each packet from `next` on: whether it is held.
    pub(crate) data: Option<Data>,
}

impl Header {
    /// Writes it, and returns the rest of `space`.
    #[inline(always)]
    pub(crate) fn encode(self, space: &mut [u8]) -> &mut [u8] {
        let kind = self.data.map_or(ACK, |data| if data.bulk { BULK } else { FRAMES });
        let (head, rest) = space.split_at_mut(ACK_HEADER_LEN);
        head[..8].copy_from_slice(&self.cookie.to_le_bytes());
        head[8..12].copy_from_slice(&self.receipt.next.to_le_bytes());
        head[12..16].copy_from_slice(&self.receipt.echo.to_le_bytes());
        head[16] = kind | if self.receipt.holes { HOLES } else { 0 };
        let Some(data) = self.data else { return rest };
        let (numbers, rest) = rest.split_at_mut(8);
        numbers[..4].copy_from_slice(&data.sequence.to_le_bytes());
        numbers[4..].copy_from_slice(&data.order.to_le_bytes());
        rest
    }

    #[inline(always)]
    pub(crate) fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let number = |bytes: &mut &[u8]| {
            let (head, rest) = bytes.split_first_chunk()?;
            *bytes = rest;
            Some(u32::from_le_bytes(*head))
        };
        let (cookie, mut rest) = bytes.split_first_chunk()?;
        let (next, echo) = (number(&mut rest)?, number(&mut rest)?);
        let (&first, mut rest) = rest.split_first()?;
        let data = match first & !HOLES {
            ACK => None,
            kind @ (FRAMES | BULK) => {
                let (sequence, order) = (number(&mut rest)?, number(&mut rest)?);
                Some(Data { bulk: kind == BULK, sequence, order })
            }
            _ => return None,
        };
        let receipt = Receipt { next, echo, holes: first & HOLES != 0 };
        Some((Self { cookie: u64::from_le_bytes(*cookie), receipt, data }, rest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_keeps_its_layout_and_a_short_one_is_refused() {
        let (receipt, mut bytes) = (Receipt { next: 2, echo: 3, holes: true }, [9; 26]);
        let data = Some(Data { bulk: true, sequence: 4, order: 5 });
        let header = Header { cookie: 1, receipt, data };
        header.encode(&mut bytes);
        assert_eq!(&bytes, b"\x01\0\0\0\0\0\0\0\x02\0\0\0\x03\0\0\0\x82\x04\0\0\0\x05\0\0\0\x09");
        assert_eq!(Header::decode(&bytes), Some((header, &[9][..])));
        assert!((0..DATA_HEADER_LEN).all(|len| Header::decode(&bytes[..len]).is_none()));
    }
}
