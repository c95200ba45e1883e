
-- The templates of each running Holdover, and of any that has lately lost touch.
CREATE TABLE members (
    process TEXT PRIMARY KEY,
    replica TEXT NOT NULL,
    -- JSON.
    templates TEXT NOT NULL,
    seen_at BIGINT NOT NULL
);

INSERT INTO idempotency_keys (key, process, repeated, expires_at)
    SELECT key, process, repeated, expires_at FROM requests;
DROP TABLE requests;

ALTER TABLE owners ADD COLUMN since BIGINT NOT NULL DEFAULT now_ms();
