//! PostgreSQL and S3, used as their docs say.
