//! A request, as the APIs' translations get it.

use crate::access::Client;
use crate::field::Field;

pub(crate) struct Ask<'a> {
    pub(crate) body: Field<'a>,
    /// The body as it came, for what parsing it as a `Value` would lose.
    pub(crate) bytes: &'a [u8],
    pub(crate) client: Client,
}
