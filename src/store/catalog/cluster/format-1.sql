
CREATE FUNCTION now_ms() RETURNS BIGINT LANGUAGE sql
    AS 'SELECT CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)';

-- One row for each running Holdover. Deleting it takes away all that it owns.
CREATE TABLE sessions (
    id TEXT PRIMARY KEY,
    -- Stays the same when a process that was out of touch begins a new session.
    process TEXT NOT NULL,
    replica TEXT NOT NULL,
    -- Where its HTTP API is, if it has one.
    url TEXT,
    closing BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
);

CREATE TABLE owners (
    key TEXT PRIMARY KEY,
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE
);

CREATE INDEX owners_by_session ON owners (session);

CREATE TABLE waiters (
    key TEXT NOT NULL,
    session TEXT NOT NULL REFERENCES sessions ON DELETE CASCADE,
    place BIGSERIAL,
    PRIMARY KEY (key, session)
);

-- The process to which a request with an Idempotency-Key was sent.
CREATE TABLE requests (
    key TEXT PRIMARY KEY,
    process TEXT NOT NULL,
    -- 1 once a second copy of the request has been sent there.
    repeated BIGINT NOT NULL,
    expires_at BIGINT NOT NULL
);

CREATE INDEX requests_by_age ON requests (expires_at);

CREATE INDEX pins_by_scope ON pins (scope_id);
