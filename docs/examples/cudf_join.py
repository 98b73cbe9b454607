"""Joins orders to their customers, and adds up the sales of each region. The join is larger than its author thinks."""

import sys

import cudf
import cupy as cp
import rmm

rmm.reinitialize(pool_allocator=True, initial_pool_size=2 << 30, maximum_pool_size=2 << 30)

ORDERS, CUSTOMERS, VERSIONS = 20_000_000, 100_000, 6
cudf.DataFrame({"customer": cp.arange(ORDERS) % CUSTOMERS, "amount": cp.ones(ORDERS)}).to_parquet("orders.parquet")

# The table of customers keeps a row for each version of each one.
ids = cp.arange(CUSTOMERS * VERSIONS) % CUSTOMERS
customers = cudf.DataFrame({"customer": ids, "region": ids % 50})
if "--fixed" in sys.argv:
    customers = customers.drop_duplicates("customer", keep="last")

orders = cudf.read_parquet("orders.parquet")
joined = orders.merge(customers, on="customer")
sales = joined.groupby("region").amount.sum()
sales.to_frame().to_parquet("sales.parquet")
print(f"{sales.sum():,.0f} in {len(sales)} regions")
