-- TPC-H 1, 3, 5, 6 and 10, without ORDER BY and LIMIT.
SELECT l_returnflag, l_linestatus, sum(l_quantity) AS sum_qty, sum(l_extendedprice) AS sum_base_price,
  sum(l_extendedprice * (1 - l_discount)) AS sum_disc_price,
  sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)) AS sum_charge,
  avg(l_quantity) AS avg_qty, avg(l_extendedprice) AS avg_price, avg(l_discount) AS avg_disc, count(*) AS count_order
FROM lineitem WHERE l_shipdate <= DATE '1995-12-01' - INTERVAL '90' DAY GROUP BY l_returnflag, l_linestatus;

SELECT l_orderkey, sum(l_extendedprice * (1 - l_discount)) AS revenue, o_orderdate, o_shippriority
FROM customer, orders, lineitem
WHERE c_mktsegment = 'BUILDING' AND c_custkey = o_custkey AND l_orderkey = o_orderkey
  AND o_orderdate < DATE '1995-03-15' AND l_shipdate > DATE '1995-03-15'
GROUP BY l_orderkey, o_orderdate, o_shippriority;

SELECT n_name, sum(l_extendedprice * (1 - l_discount)) AS revenue
FROM customer, orders, lineitem, supplier, nation, region
WHERE c_custkey = o_custkey AND l_orderkey = o_orderkey AND l_suppkey = s_suppkey AND c_nationkey = s_nationkey
  AND s_nationkey = n_nationkey AND n_regionkey = r_regionkey AND r_name = 'ASIA'
  AND o_orderdate >= DATE '1994-01-01' AND o_orderdate < DATE '1994-01-01' + INTERVAL '1' YEAR
GROUP BY n_name;

SELECT sum(l_extendedprice * l_discount) AS revenue FROM lineitem
WHERE l_shipdate >= DATE '1994-01-01' AND l_shipdate < DATE '1994-01-01' + INTERVAL '1' YEAR
  AND l_discount BETWEEN 0.06 - 0.01 AND 0.06 + 0.01 AND l_quantity < 24;

SELECT c_custkey, c_name, sum(l_extendedprice * (1 - l_discount)) AS revenue, c_acctbal, n_name, c_address, c_phone,
  c_comment
FROM customer, orders, lineitem, nation
WHERE c_custkey = o_custkey AND l_orderkey = o_orderkey AND o_orderdate >= DATE '1993-10-01'
  AND o_orderdate < DATE '1993-10-01' + INTERVAL '3' MONTH AND l_returnflag = 'R' AND c_nationkey = n_nationkey
GROUP BY c_custkey, c_name, c_acctbal, c_phone, n_name, c_address, c_comment;

-- Without state.
SELECT * FROM nation;

SELECT o_orderkey, EXTRACT(YEAR FROM o_orderdate) AS year, o_totalprice * 1.19 AS gross, o_custkey % 3 AS third,
  CASE WHEN o_shippriority = 0 THEN 'low' WHEN o_shippriority > 0 THEN 'high' END AS "Urgency"
FROM orders WHERE NOT (o_custkey IN (1, 2) OR o_totalprice < 100);

SELECT upper(c_name) || '/' || substring(c_mktsegment FROM 1 FOR 3) AS tag, length(c_name) AS letters,
  coalesce(c_acctbal, 0) AS balance, nullif(c_nationkey, 1) AS nation, round(c_acctbal, 1) AS rounded
FROM customer WHERE c_name NOT LIKE 'b%' OR c_name IS NULL;

SELECT c_nationkey AS nation, 'customer' AS role FROM customer
UNION ALL SELECT s_nationkey, 'supplier' FROM supplier WHERE s_rating * 0.5 > -100.5;

-- Joins.
SELECT c_name, o_totalprice FROM customer JOIN orders ON c_custkey = o_custkey;

SELECT o_orderkey, c_name FROM orders LEFT JOIN customer ON o_custkey = c_custkey;

SELECT c_mktsegment, o_shippriority FROM customer LEFT JOIN orders ON c_custkey = o_custkey AND o_totalprice > c_acctbal * 100;

SELECT o_orderkey FROM orders LEFT JOIN lineitem ON o_orderkey = l_orderkey AND l_returnflag = 'R' WHERE l_orderkey IS NULL;

SELECT a.s_suppkey AS low, b.s_suppkey AS high FROM supplier a, supplier b WHERE a.s_rating < b.s_rating;

SELECT c_custkey, s_suppkey FROM customer FULL JOIN supplier ON c_nationkey = s_nationkey AND c_custkey % 4 = s_suppkey;

SELECT n_name, r_name FROM region RIGHT JOIN nation ON r_regionkey IS NOT DISTINCT FROM n_regionkey;

-- Groups.
SELECT o_custkey, count(*) AS orders, count(o_totalprice) AS priced, min(o_orderdate) AS first, max(o_totalprice) AS most,
  avg(o_shippriority) AS priority, sum(o_shippriority) AS priorities
FROM orders GROUP BY o_custkey HAVING count(*) > 2;

SELECT s_nationkey, sum(s_rating) AS total, avg(s_rating) AS mean, min(s_rating) AS worst FROM supplier GROUP BY 1;

SELECT count(*) AS none, sum(l_tax) AS tax, max(l_returnflag) AS flag FROM lineitem WHERE l_quantity < 0;

SELECT l_returnflag, count(DISTINCT l_suppkey) AS suppliers, sum(DISTINCT l_tax) AS taxes,
  count(*) FILTER (WHERE l_discount > 0.05) AS cheap
FROM lineitem GROUP BY l_returnflag;

SELECT DISTINCT l_returnflag, l_suppkey FROM lineitem;

SELECT c_nationkey AS nation FROM customer UNION SELECT id FROM (VALUES (1), (7)) AS extra (id);

-- Both.
SELECT orders, count(*) AS customers
FROM (SELECT c_custkey, count(o_orderkey) AS orders FROM customer LEFT JOIN orders ON c_custkey = o_custkey GROUP BY c_custkey) AS counted
GROUP BY orders;

WITH sold AS (SELECT l_suppkey, sum(l_extendedprice) AS total FROM lineitem GROUP BY l_suppkey)
SELECT l_suppkey, total FROM sold JOIN (SELECT max(total) AS most FROM sold) AS best ON total = most;

-- Subqueries.
SELECT o_orderkey FROM orders WHERE o_custkey IN (SELECT c_custkey FROM customer WHERE c_mktsegment = 'BUILDING')
  AND NOT EXISTS (SELECT * FROM lineitem WHERE l_orderkey = o_orderkey AND l_quantity * 2000 > o_totalprice);

SELECT c_custkey, c_nationkey NOT IN (SELECT s_nationkey FROM supplier WHERE s_suppkey % 4 = c_custkey % 5) AS abroad,
  EXISTS (SELECT 1 FROM orders WHERE o_custkey = c_custkey AND o_shippriority <> c_nationkey) AS buys,
  c_acctbal > ALL (SELECT s_rating FROM supplier WHERE s_nationkey = c_nationkey) AS rich
FROM customer;

SELECT o_orderkey FROM orders WHERE o_shippriority NOT IN (SELECT c_nationkey FROM customer WHERE c_custkey = o_custkey);

SELECT c_custkey, (SELECT count(*) FROM orders WHERE o_custkey = c_custkey) AS orders,
  (SELECT n_name FROM nation WHERE n_nationkey = c_nationkey) AS nation,
  (SELECT count(*) + customer.c_custkey FROM customer AS other WHERE other.c_acctbal < customer.c_acctbal) AS poorer,
  (SELECT o_orderkey FROM orders WHERE o_custkey = c_custkey ORDER BY o_orderdate DESC, o_orderkey LIMIT 1) AS latest
FROM customer WHERE c_acctbal > (SELECT avg(c_acctbal) / 2 FROM customer);

SELECT n_nationkey FROM nation WHERE EXISTS (
  SELECT o_shippriority FROM (SELECT * FROM customer WHERE c_nationkey = n_nationkey) LEFT JOIN orders ON o_custkey = c_custkey
  WHERE c_custkey IN (SELECT s_suppkey FROM supplier WHERE s_nationkey <> n_regionkey UNION ALL SELECT n_nationkey)
  GROUP BY 1 HAVING count(*) > n_regionkey);

SELECT c_custkey, best.* FROM customer LEFT JOIN LATERAL (
  SELECT o_orderkey FROM orders WHERE o_custkey = c_custkey ORDER BY o_totalprice DESC, 1 LIMIT 2) AS best ON true;

SELECT * FROM (SELECT o_orderkey, o_custkey AS k FROM orders) SEMI JOIN (SELECT c_custkey AS k FROM customer) USING (k)
  ANTI JOIN supplier ON s_suppkey = k AND s_nationkey > 0;

SELECT o_orderkey FROM orders WHERE (o_custkey, o_orderdate) IN (SELECT o_custkey, max(o_orderdate) FROM orders GROUP BY 1);

-- Sets.
(SELECT l_suppkey AS k, l_returnflag AS flag FROM lineitem EXCEPT ALL SELECT o_custkey, 'R' FROM orders)
UNION ALL (SELECT o_custkey, 'all' FROM orders INTERSECT ALL SELECT l_suppkey, 'all' FROM lineitem WHERE l_tax > 0.05)
UNION ALL (SELECT o_custkey, 'once' FROM orders EXCEPT SELECT c_custkey, 'once' FROM customer INTERSECT SELECT s_suppkey, 'once' FROM supplier);

SELECT l_returnflag, l_linestatus, l_suppkey, grouping(l_returnflag, l_suppkey) AS level, count(*) AS n, max(l_tax) AS tax
FROM lineitem GROUP BY ROLLUP (l_returnflag, l_linestatus), CUBE (l_suppkey);

-- Order.
SELECT o_custkey, o_orderkey FROM orders
QUALIFY row_number() OVER (PARTITION BY o_custkey ORDER BY o_orderdate DESC, o_orderkey) <= 2;

SELECT DISTINCT ON (1) l_suppkey, l_lineitemkey FROM lineitem ORDER BY l_shipdate DESC, l_lineitemkey;

SELECT l_suppkey, l_tax, place FROM (SELECT *, rank() OVER (PARTITION BY l_suppkey ORDER BY l_tax) AS place FROM lineitem) WHERE place < 6
UNION ALL SELECT NULL, l_tax, dense_rank() OVER (ORDER BY l_tax DESC NULLS FIRST) AS place FROM lineitem QUALIFY place = 2;

SELECT o_custkey, sum(o_totalprice) AS total FROM orders GROUP BY 1 ORDER BY count(*) DESC, 2, 1 LIMIT 4 OFFSET 1;

SELECT o_orderkey, lag(o_totalprice) OVER own AS before, lead(o_shippriority, 2, -1) OVER own AS after, ntile(3) OVER own AS third,
  sum(o_totalprice) OVER own AS so_far, last_value(o_totalprice IGNORE NULLS) OVER own AS known,
  min(o_totalprice) OVER (own ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING) AS near, nth_value(o_orderkey, 2) OVER own AS second,
  count(*) OVER (PARTITION BY o_shippriority ORDER BY o_orderdate DESC RANGE BETWEEN INTERVAL 30 DAYS PRECEDING AND CURRENT ROW) AS month,
  avg(o_orderkey) FILTER (WHERE o_orderkey > 9) OVER (ORDER BY o_custkey GROUPS BETWEEN 1 FOLLOWING AND 2 FOLLOWING) AS next,
  percent_rank() OVER (ORDER BY o_custkey) AS below, cume_dist() OVER (ORDER BY o_custkey) AS up_to,
  count(DISTINCT o_shippriority) OVER (PARTITION BY o_custkey) AS priorities
FROM orders WINDOW own AS (PARTITION BY o_custkey ORDER BY o_orderdate, o_orderkey);

-- Recursion.
WITH RECURSIVE edges AS (SELECT DISTINCT o_custkey AS source, o_orderkey % 16 AS target FROM orders WHERE o_shippriority = 0),
  reach (source, target) AS (SELECT * FROM edges UNION SELECT reach.source, edges.target FROM reach JOIN edges ON reach.target = edges.source)
SELECT * FROM reach;

WITH RECURSIVE walks AS (
  SELECT s_suppkey AS node, 0 AS depth FROM supplier
  UNION ALL SELECT o_orderkey % 16, depth + 1 FROM walks, orders
  WHERE o_custkey = node AND depth < 3 AND NOT EXISTS (SELECT 1 FROM customer WHERE c_custkey = node AND c_nationkey = 0))
SELECT depth, count(*) AS walks FROM walks GROUP BY depth;

-- Functions.
SELECT l_suppkey, stddev(l_quantity) AS deviation, var_pop(l_tax) AS variance, covar_samp(l_tax, l_quantity) AS covariance,
  bool_and(l_tax > 0) AS taxed, bool_or(l_tax > 0.07) AS dear, count_if(l_returnflag = 'R') AS returned,
  arg_max(l_returnflag, l_lineitemkey) AS flag, median(l_lineitemkey) AS middle,
  percentile_disc(0.3) WITHIN GROUP (ORDER BY l_shipdate) AS early, quantile_cont(l_orderkey, 0.9) AS late,
  string_agg(DISTINCT l_linestatus, '/' ORDER BY l_linestatus DESC) AS statuses,
  array_agg(l_orderkey ORDER BY l_lineitemkey) FILTER (WHERE l_tax = 0) AS untaxed
FROM lineitem GROUP BY l_suppkey;

SELECT c_custkey, item, place, md5(c_name) AS hashed FROM customer, UNNEST([c_nationkey, c_custkey // 2]) WITH ORDINALITY AS items (item, place);
