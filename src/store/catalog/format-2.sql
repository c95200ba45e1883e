-- Grows with each change that the store's records repeat. 0 until the scope has a record.
ALTER TABLE scopes ADD COLUMN revision BIGINT NOT NULL DEFAULT 0;

-- The history and the retention with which the scope was last collected.
ALTER TABLE scopes ADD COLUMN collected TEXT;

-- The sandbox's user when the snapshot was saved, if that is known.
ALTER TABLE snapshots ADD COLUMN sandbox_user TEXT;

-- 1 if a lease or a service has run in the container since its last save.
ALTER TABLE containers ADD COLUMN dirty BIGINT NOT NULL DEFAULT 1;

-- JSON: the boot in which the container's files were last known to be whole.
ALTER TABLE containers ADD COLUMN boot TEXT;

-- The scopes that came from another catalog, each with its head at that time.
CREATE TABLE migrated (
    scope_id TEXT PRIMARY KEY,
    head BIGINT NOT NULL
);

-- One row for each request with an Idempotency-Key that must outlast its process.
CREATE TABLE idempotency_keys (
    -- A hash of the tenant and the key, or a copy of `spent` if the request was never routed.
    key TEXT PRIMARY KEY,
    -- In a cluster, the process to which the request was sent.
    process TEXT NOT NULL DEFAULT '',
    -- 1 once a second copy of the request has been sent there.
    repeated BIGINT NOT NULL DEFAULT 0,
    -- Set once a one-request turn has begun: a hash of the tenant, the key and the request.
    spent TEXT UNIQUE,
    expires_at BIGINT NOT NULL
) WITHOUT ROWID;
CREATE INDEX idempotency_keys_by_age ON idempotency_keys (expires_at);
INSERT INTO idempotency_keys (key, spent, expires_at) SELECT key, key, expires_at FROM spent_keys;
DROP TABLE spent_keys;

-- 'pooled', 'empty', 'in_use' or 'stranded'. A container that is neither of the last two is removed,
-- and never saved.
ALTER TABLE containers ADD COLUMN state TEXT NOT NULL DEFAULT 'empty';

-- If pooled: the instance that keeps it. If stranded: the root of the head at that time, or ''.
ALTER TABLE containers ADD COLUMN detail TEXT;

UPDATE containers SET detail = COALESCE(stranded_at, holder), state = CASE
    WHEN in_use = 1 THEN 'in_use'
    WHEN stranded_at IS NOT NULL THEN 'stranded'
    WHEN holder IS NOT NULL THEN 'pooled'
    ELSE 'empty' END;
DROP INDEX one_container_in_use;
ALTER TABLE containers DROP COLUMN holder;
ALTER TABLE containers DROP COLUMN in_use;
ALTER TABLE containers DROP COLUMN stranded_at;
CREATE UNIQUE INDEX one_container_in_use ON containers (scope_id) WHERE state = 'in_use';
