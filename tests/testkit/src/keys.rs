//! Two age keys that protect nothing.

#[derive(Clone, Copy)]
pub struct Key {
    pub secret: &'static str,
    pub public: &'static str,
}

pub const ONE: Key = Key {
    secret: "AGE-SECRET-KEY-1HVUGAGXY6DEU83WMTF7XVMLN89Y3YTGL6KUCCKTGHNZL428MGFWQLLU3CL",
    public: "age1uakkx8emul95qltmppm83x5w3ef6gh6e52smjn3vgxukhymqcums232twn",
};
pub const TWO: Key = Key {
    secret: "AGE-SECRET-KEY-1KLWCH2P2YXKW7E4E3K9LZ4QZAWQ0HTFQL6EM0TTRXYNM4G74T9DQHNWZZF",
    public: "age125z5753qhwu9tgfvxcqjjltmhqg4xq966kzgatemsr46fz5gx9kqws9r6l",
};

impl Key {
    /// As `age-keygen` writes it.
    pub fn file(self) -> String {
        format!("# created: 2026-01-01T00:00:00Z\n# public key: {}\n{}\n", self.public, self.secret)
    }
}
