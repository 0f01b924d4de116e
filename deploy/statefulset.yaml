# A cluster of three members as a Kubernetes StatefulSet, for Kubernetes 1.30 or later. See docs/deployment.md.
#
#   kubectl create secret generic allhands --from-literal=secret="$(allhands secret)"
#   kubectl apply -f statefulset.yaml
#
# Its variables are tested on network namespaces. No real cluster has run it.

# How members find each other.
apiVersion: v1
kind: Service
metadata:
  name: search-members
spec:
  # Headless, so that its name stands for the address of every pod.
  clusterIP: None
  # A member must be found before it is ready, since the founders cannot be ready before they have met.
  publishNotReadyAddresses: true
  selector:
    app: search
---
# How clients find a member that is ready.
apiVersion: v1
kind: Service
metadata:
  name: search
spec:
  selector:
    app: search
  ports:
    - port: 80
      targetPort: http
---
# Draining nodes takes one member at a time, as a rolling update does.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: search
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app: search
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: search
spec:
  serviceName: search-members
  replicas: 3
  # By default the second pod would wait for the first to be ready, which cannot found a cluster alone.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: search
  template:
    metadata:
      labels:
        app: search
    spec:
      # For the pause below, the requests under way, passing on its state, and `leave`.
      terminationGracePeriodSeconds: 60
      # A service named allhands would otherwise add ALLHANDS_* variables of its own.
      enableServiceLinks: false
      # So that losing a node leaves a majority.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app: search
      containers:
        - name: member
          # Yours, such as examples/sharded_search. It calls allhands::join_cluster(), and on SIGTERM drains and calls
          # `leave`. Make it the entry point itself, since a shell does not pass the signal on.
          image: example.invalid/program:1
          args: ["0.0.0.0:8080"]
          ports:
            - name: http
              containerPort: 8080
            - name: members
              containerPort: 7400
          # A member's name is its host's, which is the pod's: search-0, search-1, search-2.
          env:
            - name: ALLHANDS_SEEDS
              value: search-members:7400
            - name: ALLHANDS_PORT
              value: "7400"
            # Over half of the replicas, so that they cannot found two clusters. Raise it with them.
            - name: ALLHANDS_MIN_SIZE
              value: "2"
            - name: ALLHANDS_SECRET_FILE
              value: /run/allhands/secret
            # Pods wait for nodes and images.
            - name: ALLHANDS_JOIN_TIMEOUT
              value: 10m
          # Ready means that it holds its state. A rolling update waits for that before it stops the next member.
          readinessProbe:
            httpGet:
              path: /ready
              port: http
            periodSeconds: 2
          lifecycle:
            # Clients are sent to a pod for a moment after it is told to end. SIGTERM comes after this pause.
            preStop:
              sleep:
                seconds: 5
          volumeMounts:
            - name: secret
              mountPath: /run/allhands
              readOnly: true
      volumes:
        - name: secret
          secret:
            secretName: allhands
