-- Describes the tables whose ids are in {tables}. It takes no lock on them, so no migration can block it.
SELECT c.oid::int8 AS id, n.nspname AS schema, c.relname AS name,
  has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE') AS is_readable,
  (SELECT json_agg(json_build_object(
      'name', a.attname, 'number', a.attnum, 'type_id', a.atttypid::int8, 'is_generated', a.attgenerated <> '',
      'base_id', base.id::int8, 'modifier', base.modifier,
      'dimensions', CASE WHEN a.attndims > 1 THEN a.attndims ELSE base.dimensions END) ORDER BY a.attnum)
    FROM pg_attribute a, LATERAL (
      -- Goes from a domain to its base type, and from an array to its items.
      WITH RECURSIVE walk (id, modifier, dimensions, step) AS (
        SELECT a.atttypid, a.atttypmod, 0, 0
        UNION ALL
        SELECT CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.typelem END,
          CASE t.typtype WHEN 'd' THEN t.typtypmod ELSE modifier END, dimensions + (t.typtype <> 'd')::int, step + 1
        FROM walk JOIN pg_type t ON t.oid = walk.id
        WHERE t.typtype = 'd' OR (t.typinput = 'array_in'::regproc AND t.typdelim = ','))
      SELECT * FROM walk ORDER BY step DESC LIMIT 1) base
    WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped) AS columns,
  (WITH RECURSIVE used (id) AS (
      SELECT atttypid FROM pg_attribute WHERE attrelid = c.oid AND atttypid >= 16384
      UNION
      SELECT part.id FROM used JOIN pg_type t ON t.oid = used.id, LATERAL (
        SELECT t.typbasetype UNION SELECT t.typelem UNION SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
        UNION SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid) part (id) WHERE part.id >= 16384)
    SELECT coalesce(json_object_agg(id, text), '{}') FROM (
      SELECT e.oid, e.enumlabel::text FROM used JOIN pg_enum e ON e.enumtypid = used.id
      UNION ALL
      SELECT t.oid, ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 ORDER BY attnum)::text
      FROM used JOIN pg_type t ON t.oid = used.id WHERE t.typtype = 'c') part (id, text)) AS type_parts,
  (WITH RECURSIVE tree (id, attached) AS (
      SELECT c.oid, NULL::json
      UNION ALL
      SELECT i.inhrelid, json_build_array(i.xmin::text::int8, i.cmin::text::int8)
      FROM tree JOIN pg_inherits i ON i.inhparent = tree.id WHERE c.relkind = 'p')
    SELECT json_agg(json_build_object(
      'id', r.oid::int8, 'sql_name', r.oid::regclass::text, 'kind', r.relkind, 'is_logged', r.relpersistence = 'p',
      'identity', r.relreplident, 'file', r.relfilenode::int8,
      'attached', tree.attached, 'created', json_build_array(first.xmin::text::int8, first.cmin::text::int8),
      'was_created_as_partition', EXISTS (SELECT FROM pg_attribute
        WHERE attrelid = r.oid AND attinhcount > 0 AND xmin = first.xmin AND cmin = first.cmin),
      'attributes', (SELECT sum(xmin::text::int8) FROM pg_attribute WHERE attrelid = r.oid AND attnum > 0),
      'with_defaults', ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = r.oid AND atthasmissing),
      'membership', (SELECT m.oid || ':' || p.xmin FROM pg_publication_rel m JOIN pg_publication p ON p.oid = m.prpubid
        WHERE m.prrelid = r.oid AND p.pubname = {publication}),
      'keys', ARRAY(SELECT a.attname FROM pg_index i, unnest(i.indkey) WITH ORDINALITY k (number, nth), pg_attribute a
        WHERE i.indrelid = r.oid AND i.indimmediate AND i.indisvalid AND k.nth <= i.indnkeyatts
          AND CASE r.relreplident WHEN 'i' THEN i.indisreplident ELSE i.indisprimary END
          AND a.attrelid = r.oid AND a.attnum = k.number ORDER BY k.nth)) ORDER BY r.oid <> c.oid, r.oid)
    -- Nothing updates a system column's entry, whereas attaching a table updates that of every other column.
    FROM tree JOIN pg_class r ON r.oid = tree.id
      JOIN pg_attribute first ON first.attrelid = r.oid AND first.attnum = -1) AS relations
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = ANY ({tables}::oid[])
ORDER BY 2, 3
