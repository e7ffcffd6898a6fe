//! Reads records, and says which connections and which periods they cover.
