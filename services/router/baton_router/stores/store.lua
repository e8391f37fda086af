-- The operations of store.py, each in one atomic step and by Redis's own clock.
--
--   baton:responses:KEY             a hash: the record's fields, with `state`, `holder` and `losses`
--   baton:responses:KEY:log         a list: its entries
--   baton:responses:sizes           a hash: each record's bytes, and their `total`
--   baton:responses:finished        a sorted set of keys, by when each expires
--   baton:responses:running:FORMAT  a sorted set of keys, by when each lease lapses

local operation, key, holder = ARGV[1], ARGV[2], ARGV[3]
local settings, given = cjson.decode(ARGV[4]), cjson.decode(ARGV[5])

local PREFIX = 'baton:responses:'
local SIZES, FINISHED = PREFIX .. 'sizes', PREFIX .. 'finished'
local RUNNING = PREFIX .. 'running:' .. settings.format
local BATCH = 64
local TOMBSTONE_S = 600

local record, log = PREFIX .. key, PREFIX .. key .. ':log'
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000

local function size_of(name)
  return tonumber(redis.call('HGET', SIZES, name) or 0)
end

local function drop(name)
  redis.call('UNLINK', PREFIX .. name, PREFIX .. name .. ':log')
  redis.call('HINCRBY', SIZES, 'total', 0 - size_of(name))
  redis.call('HDEL', SIZES, name)
  redis.call('ZREM', FINISHED, name)
  redis.call('ZREM', RUNNING, name)
end

-- Membership needs Redis to take writes, so records get at most half of what all else leaves.
local function capacity()
  local info = redis.call('INFO', 'memory')
  local limit = tonumber(info:match('\nmaxmemory:(%d+)'))
  if limit == 0 then
    return settings.capacity
  end
  local others = tonumber(info:match('\nused_memory:(%d+)')) - size_of('total')
  return math.min(settings.capacity, (limit - others) / 2)
end

local function make_room(room)
  while size_of('total') > room do
    local oldest = redis.call('ZRANGE', FINISHED, 0, 0)[1]
    if not oldest then
      return false
    end
    drop(oldest)
  end
  return true
end

local function renew(is_finished)
  -- A running record outlasts its lease, however short the lifetime is.
  local lifetime = settings.lifetime_ms + (is_finished and 0 or TOMBSTONE_S * 1000)
  redis.call('PEXPIRE', record, lifetime)
  redis.call('PEXPIRE', log, lifetime)
  if is_finished then
    redis.call('ZREM', RUNNING, key)
    redis.call('ZADD', FINISHED, now + lifetime, key)
  else
    redis.call('ZADD', RUNNING, now + settings.lease_ms, key)
  end
end

local state, held_by = unpack(redis.call('HMGET', record, 'state', 'holder'))
local operations = {}

-- After the arguments above come the values of the fields in `given.names`, and then the entries.
function operations.write()
  local is_new = given.after == cjson.null
  if state and held_by ~= holder then
    return 'fenced'
  elseif state == 'finished' then
    return 'written'
  elseif is_new then
    drop(key)
  end
  local has = redis.call('LLEN', log) - (is_new and 0 or given.after)
  if has < 0 or not (state or is_new) then
    return 'missing'
  end

  local first_entry = 6 + #given.names + has
  local growth = is_new and settings.record_bytes or 0
  for index, name in ipairs(given.names) do
    growth = growth + #ARGV[5 + index] - redis.call('HSTRLEN', record, name)
  end
  for index = first_entry, #ARGV do
    growth = growth + #ARGV[index] + settings.entry_bytes
  end
  local room = capacity()
  if is_new and growth > room then
    return 'full'
  elseif not make_room(room - growth) and (is_new or not given.last) then
    if not is_new then
      renew(false)
    end
    return 'full'
  end

  redis.call('HSET', record, 'holder', holder, 'state', given.last and 'finished' or 'running')
  for index, name in ipairs(given.names) do
    redis.call('HSET', record, name, ARGV[5 + index])
  end
  for index = first_entry, #ARGV do
    redis.call('RPUSH', log, ARGV[index])
  end
  redis.call('HINCRBY', SIZES, key, growth)
  redis.call('HINCRBY', SIZES, 'total', growth)
  renew(given.last)
  make_room(room)
  return 'written'
end

function operations.get()
  if given.renew and state == 'finished' then
    renew(true)
  end
  return redis.call('HMGET', record, unpack(given.names))
end

function operations.read()
  return {state or 'missing', redis.call('LRANGE', log, given.first, given.last)}
end

function operations.delete()
  drop(key)
  if state == 'running' then
    -- Or its holder would take it for lost, and write it anew.
    redis.call('HSET', record, 'state', 'deleted')
    redis.call('EXPIRE', record, TOMBSTONE_S)
  end
end

function operations.seize()
  if state ~= 'running' then
    return 0
  end
  redis.call('HSET', record, 'holder', holder)
  renew(false)
  return 1
end

function operations.adopt()
  local adopted = {}
  for _, name in ipairs(redis.call('ZRANGEBYSCORE', RUNNING, '-inf', now, 'LIMIT', 0, BATCH)) do
    if redis.call('EXISTS', PREFIX .. name) == 1 then
      redis.call('HSET', PREFIX .. name, 'holder', holder)
      redis.call('ZADD', RUNNING, now + settings.lease_ms, name)
      table.insert(adopted, {name, redis.call('HINCRBY', PREFIX .. name, 'losses', 1)})
    else
      drop(name)
    end
  end
  return adopted
end

function operations.release()
  if state == 'running' and held_by == holder then
    redis.call('HSET', record, 'holder', '')
    redis.call('HINCRBY', record, 'losses', -1)
    redis.call('ZADD', RUNNING, now, key)
  end
end

function operations.sweep()
  for _, name in ipairs(redis.call('ZRANGEBYSCORE', FINISHED, '-inf', now, 'LIMIT', 0, BATCH)) do
    drop(name)
  end
  make_room(capacity())
end

return operations[operation]()
